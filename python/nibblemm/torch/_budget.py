"""Spending bits where they lower the error most."""

from collections.abc import Sequence
from typing import NamedTuple

_MUCH_SLOWER = 1.4
"""Estimates of time are rough, and leave out the pass that quantizes X."""


class Option(NamedTuple):
    """A scheme for layers that go together."""

    scheme: str
    code_bits: int
    weights: int
    bits: int
    """Of all their codes and scales."""
    error: float = 0
    microseconds: float = 0


def without_slow(options: list[Option], mean_bits: float) -> list[Option]:
    """Drops each for which one with codes as wide is much faster, and can be afforded."""

    def beats(other: Option, own: Option) -> bool:
        fits = other.bits <= max(own.bits, mean_bits * own.weights)
        is_faster = other.microseconds * _MUCH_SLOWER < own.microseconds
        return fits and is_faster and other.code_bits >= own.code_bits

    return [own for own in options if not any(beats(other, own) for other in options)]


def spare_bits(menus: Sequence[list[Option]], mean_bits: float) -> float:
    """What is left when each takes its smallest option."""
    weights = sum(menu[0].weights for menu in menus)
    least = sum(min(option.bits for option in menu) for menu in menus)
    if least > mean_bits * weights:
        raise ValueError(
            f"bits is {mean_bits}, but the smallest schemes take {least / weights:.3f}"
        )
    return mean_bits * weights - least


def spend(menus: Sequence[list[Option]], mean_bits: float) -> list[Option]:
    """One of each menu. It takes the step that gains most for each bit, while any fits."""
    spare = spare_bits(menus, mean_bits)
    chosen = [min(menu, key=lambda option: (option.bits, option.error)) for menu in menus]
    while steps := [
        ((now.error - option.error) / max(option.bits - now.bits, 1), i, option)
        for i, now in enumerate(chosen)
        for option in menus[i]
        if option.error < now.error and option.bits - now.bits <= spare
    ]:
        _, i, option = max(steps)
        spare -= option.bits - chosen[i].bits
        chosen[i] = option
    return chosen
