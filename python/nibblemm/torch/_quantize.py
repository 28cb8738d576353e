"""Quantizing a whole model."""

import sys
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nibblemm.torch import _layers
from nibblemm.torch._calibration import calibrate
from nibblemm.torch._choice import choose_layers
from nibblemm.torch._dense import is_stack, key_at
from nibblemm.torch._guide import Guide
from nibblemm.torch._replace import put_weight
from nibblemm.torch._routers import let_routers_load
from nibblemm.torch._samples import Samples
from nibblemm.torch._stacks import quantize_for


def summary(verb: str, outcomes: dict[str, str]) -> list[str]:
    """A line for each outcome, with some of the names that had it."""
    groups, lines = defaultdict(list), []
    for name, outcome in outcomes.items():
        groups[outcome].append(name)
    for outcome, names in groups.items():
        sample = ", ".join(names[:2]) + ", ..." * (len(names) > 2)
        lines.append(f"{verb} {len(names)} ({outcome}): {sample}")
    return lines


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
    errors: dict[str, float] = field(default_factory=dict)
    """Under calibration: what rounding each weight adds to its outputs, relative to their size."""
    poorly_calibrated: dict[str, str] = field(default_factory=dict)
    """Why the samples told little or nothing of a layer, or of an expert, as in `name[3]`."""

    def __repr__(self) -> str:
        lines = [f"parameters: {self.bytes_before / 1e6:.1f} MB -> {self.bytes_after / 1e6:.1f} MB"]
        verbs = "quantized", "left", "poorly calibrated"
        for verb, outcomes in zip(
            verbs, (self.quantized, self.left, self.poorly_calibrated), strict=True
        ):
            lines += summary(verb, outcomes)
        if self.errors:
            worst = max(self.errors, key=self.errors.__getitem__)
            lines.append(f"largest error of outputs: {self.errors[worst]:.1%}, in {worst}")
        return "\n".join(lines)


def _parameter_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _suits_refit(model: nn.Module, tied: list[str], scheme: str) -> bool:
    """Not a weight with several uses, nor an expert, whose tokens change with the routing. Under a
    4-bit X the drift is mostly noise, and fitting it does harm."""
    is_expert = is_stack(model, tied[0]) or _layers.is_within(tied[0], ["experts"])
    return len(tied) == 1 and not is_expert and not scheme.startswith("w4a4")


def quantize_model(
    model: nn.Module,
    scheme: _layers.Schemes,
    *,
    filter: _layers.Filter | None = None,
    search: bool = False,
    calibration: Samples | None = None,
    device: Any = None,
    progress: bool | None = None,
) -> Report:
    """Quantizes the model's linear layers and experts in place, freeing each dense weight in turn.

    scheme: a name, or names by patterns of layer names, as in `{"lm_head": None, "*": "w4a8"}`.
        The first pattern that matches counts, and None leaves a layer dense. Where `-hN` does not
        divide a layer's K, the layer gets the largest block that does.
    filter: given a layer's name and the layer, says whether to quantize it. For a stack of experts
        it gets the parameter's name, and a layer on the meta device that is shaped like one expert.
    search: as for `nibblemm.quantize`.
    calibration: batches, each a tensor, or a tuple or dict of the model's arguments; or a function
        that runs the model. Each layer is then rounded for the least error on its inputs.
    device: where calibration takes one block at a time. By default each stays where it is.
    progress: whether to count layers on stderr. By default, if that is a terminal.

    Schemes and weights are all checked before the first layer changes.
    """
    _layers.check_model(model)
    if device is not None and calibration is None:
        raise ValueError(
            "device is for calibration; without it, layers are quantized where they are"
        )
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
    pending = {names[0]: names for names in tied.values()}
    errors, poor = {}, {}

    def quantize(first: str, guide: Guide | None = None) -> None:
        weight = quantize_for(model, first, dense_at(first), chosen[first], search, guide=guide)
        for name in pending.pop(first):
            weight = put_weight(model, name, weight)
        for expert, note in guide.notes.items() if guide else ():
            poor[f"{first}[{expert}]" if is_stack(model, first) else first] = note
        if guide and (error := guide.error()) is not None:
            errors[first] = error
        if progress:
            line = f"\rquantized {len(tied) - len(pending)} of {len(tied)} layers"
            print(line, end="" if pending else "\n", file=sys.stderr, flush=True)

    if calibration is None:
        for first in list(pending):
            quantize(first)
    else:
        work_on = None if device is None else torch.device(device)
        refitted = {
            name for name, names in pending.items() if _suits_refit(model, names, chosen[name])
        }
        calibrate(model, list(pending), refitted, calibration, work_on, quantize)
    return Report(chosen, left, before, _parameter_bytes(model), errors, poor)
