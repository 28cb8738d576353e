"""Quantizing a whole model."""

import sys
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from torch import nn

from nibblemm.torch import _layers
from nibblemm.torch._choice import choose_layers
from nibblemm.torch._dense import key_at
from nibblemm.torch._replace import put_weight
from nibblemm.torch._routers import let_routers_load
from nibblemm.torch._stacks import quantize_for


@dataclass(frozen=True, repr=False)
class Report:
    """What `quantize_model` did. It prints as a summary."""

    quantized: dict[str, str]
    """The scheme of each quantized layer, and of each stack of experts."""
    left: dict[str, str]
    """Why each other layer or matrix was left alone."""
    bytes_before: int
    """Of all the model's parameters."""
    bytes_after: int

    def __repr__(self) -> str:
        lines = [f"parameters: {self.bytes_before / 1e6:.1f} MB -> {self.bytes_after / 1e6:.1f} MB"]
        for verb, outcomes in (("quantized", self.quantized), ("left", self.left)):
            groups = defaultdict(list)
            for name, outcome in outcomes.items():
                groups[outcome].append(name)
            for outcome, names in groups.items():
                sample = ", ".join(names[:2]) + ", ..." * (len(names) > 2)
                lines.append(f"{verb} {len(names)} ({outcome}): {sample}")
        return "\n".join(lines)


def _parameter_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def quantize_model(
    model: nn.Module,
    scheme: _layers.Schemes,
    *,
    filter: _layers.Filter | None = None,
    search: bool = False,
    progress: bool | None = None,
) -> Report:
    """Quantizes the model's linear layers and experts in place, freeing each dense weight in turn.

    scheme: a name, or names by patterns of layer names, as in `{"lm_head": None, "*": "w4a8"}`.
        The first pattern that matches counts, and None leaves a layer dense. Where `-hN` does not
        divide a layer's K, the layer gets the largest block that does.
    filter: given a layer's name and the layer, says whether to quantize it. For a stack of experts
        it gets the parameter's name, and a layer on the meta device that is shaped like one expert.
    search: as for `nibblemm.quantize`.
    progress: whether to count layers on stderr. By default, if that is a terminal.

    Schemes and weights are all checked before the first layer changes.
    """
    _layers.check_model(model)
    chosen, left = choose_layers(model, scheme, filter)

    def dense_at(place: str) -> nn.Parameter:
        return model.get_parameter(key_at(model, place))

    tied: dict[Hashable, list[str]] = defaultdict(list)
    for name in chosen:
        tied[_layers.identity(dense_at(name))].append(name)
        _layers.check_finite(name, dense_at(name).detach())
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()

    let_routers_load(model, left)
    before = _parameter_bytes(model)
    for done, names in enumerate(tied.values(), 1):
        first = names[0]
        weight = quantize_for(model, first, dense_at(first), chosen[first], search)
        for name in names:
            weight = put_weight(model, name, weight)
        if progress:
            end = "\n" if done == len(tied) else ""
            print(f"\rquantized {done} of {len(tied)} layers", end=end, file=sys.stderr, flush=True)
    return Report(chosen, left, before, _parameter_bytes(model))
