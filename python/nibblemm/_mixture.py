"""The record of a mixture of experts, its rules, and running it on real memory."""

import math
from typing import NamedTuple

from nibblemm import _native
from nibblemm._dtypes import FLOATS, U8, dtype_id
from nibblemm._format import Format
from nibblemm._gate import activation_flag
from nibblemm._place import Array
from nibblemm._places import operand_on, optional_on, place_of
from nibblemm._quantize_x import flags_at


class Formula(NamedTuple):
    activation: str
    limit: float
    """0 for none."""
    alpha: float
    beta: float
    weights_on_input: bool


class Mixture(NamedTuple):
    x: Array
    gate_up: tuple[Format, Array]
    down: tuple[Format, Array]
    ids: Array
    weights: Array
    gate_up_bias: Array | None
    down_bias: Array | None
    formula: Formula
    flags: int


def check_formula(formula: Formula, is_gated: bool) -> None:
    activation, _, alpha, beta, _ = formula
    activation_flag(activation)
    if not (0 < abs(alpha) < math.inf and abs(beta) < math.inf):
        raise ValueError(f"alpha is {alpha} and beta {beta}; both must be finite, and alpha not 0")
    if alpha != 1 and activation != "silu":
        raise ValueError(f"alpha is {alpha}, but only silu takes one")
    if beta and not is_gated:
        raise ValueError(f"beta is {beta}, but these experts have no gate")


def check_shapes(mixture: Mixture) -> None:
    """All that traced code must know before it has any values."""
    x, (first, _), (second, _), ids, weights, gate_up_bias, down_bias, *_ = mixture
    for name, fmt in (("gate_up", first), ("down", second)):
        if not fmt.experts:
            raise ValueError(f"{name} is one weight; it must be a stack of experts")
    if second.shape[:2] != (first.experts, first.k) or first.n not in (second.k, 2 * second.k):
        raise ValueError(
            f"down is {[*second.shape]}, and gate_up is {[*first.shape]}; they must be [E, H, I] "
            "and [E, 2I, H], or [E, I, H] with no gate"
        )
    if not x.ndim or x.shape[-1] != first.k:
        raise ValueError(f"x has the shape {tuple(x.shape)}; its last axis must be H = {first.k}")
    if not ids.ndim or tuple(ids.shape[:-1]) != tuple(x.shape[:-1]) or not ids.shape[-1]:
        wanted = ", ".join([*map(str, x.shape[:-1]), "k"])
        raise ValueError(f"ids has the shape {tuple(ids.shape)}; it must be ({wanted})")
    if tuple(weights.shape) != tuple(ids.shape):
        shapes = f"{tuple(weights.shape)}; it must be that of ids, {tuple(ids.shape)}"
        raise ValueError(f"weights has the shape {shapes}")
    dtype_id("weights", weights.dtype)
    for name, bias, fmt in (
        ("gate_up_bias", gate_up_bias, first),
        ("down_bias", down_bias, second),
    ):
        if bias is not None and (shape := tuple(bias.shape)) != fmt.shape[:2]:
            raise ValueError(f"{name} has the shape {shape}; it must be {fmt.shape[:2]}")


def run_mixture(mixture: Mixture) -> Array:
    x, (first, gate_up), (second, down), ids, weights, *biases, formula, flags = mixture
    place, stacks = place_of("x", x), place_of("gate_up", gate_up)
    y = place.empty(tuple(x.shape), dtype_id("x", x.dtype, FLOATS))
    call = (
        stacks.context,
        stacks.stream(),
        stacks.weight(first, gate_up),
        (second.raw, operand_on(stacks, "down", down)),
        operand_on(stacks, "x", x),
        place.describe("y", y),
        operand_on(stacks, "ids", ids),
        operand_on(stacks, "weights", weights),
        optional_on(stacks, "gate_up_bias", biases[0]),
        optional_on(stacks, "down_bias", biases[1]),
        (activation_flag(formula.activation), *formula[1:]),
        flags_at(first, flags, math.prod(ids.shape)),
    )
    if size := _native.moe(*call, None):
        _native.moe(*call, place.describe("workspace", place.empty((size,), U8)))
    return y
