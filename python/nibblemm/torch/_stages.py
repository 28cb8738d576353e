"""Finding, on one sample, the order in which a block's layers can be refitted.

A refit makes up for the errors of the layers before it. So those must be final by then, or two
layers would both mend one error; and the layer must serve only that one call.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nibblemm.torch._blocks import Block, main_tensor, watching
from nibblemm.torch._lockstep import Arguments, Run, in_lockstep

_MOST_STAGES = 12
"""Of a block. Each runs it again from its start."""
_TOLERANCE = 0.05


class Stage(NamedTuple):
    layers: list[str]
    """They share an X."""
    is_last_term: bool = False
    """Its output is added to the block's, so it can mend the error of the residual stream too."""


def _is_last_term(block: Block, layer: str, arguments: Arguments, before: Tensor | None) -> bool:
    """Whether a nudge to the layer's output comes out of the block unchanged."""
    if layer == block.name or before is None or not before.is_floating_point():
        return False
    nudge = before.flip(-1)

    def nudged(_module: nn.Module, _args: Any, y: Tensor) -> Tensor:
        fits = y.numel() == nudge.numel() and y.shape[-1] == nudge.shape[-1]
        return y + nudge.reshape(y.shape).to(y.dtype) if fits else y

    with block.model.get_submodule(layer).register_forward_hook(nudged):
        after = main_tensor(block.rehearse(arguments, {}))
    if after is None or after.shape != before.shape:
        return False
    return bool((after.float() - before - nudge).norm() < _TOLERANCE * nudge.float().norm())


def _stages_of(block: Block, layers: list[str], arguments: Arguments) -> list[Stage]:
    by_input: dict[tuple[int, int], tuple[Tensor, Stage]] = {}  # each X is kept, so its id is too

    def note(layer: str, x: Tensor, *_: Any) -> None:
        by_input.setdefault((id(x), x._version), (x, Stage([])))[1].layers.append(layer)

    output = block.rehearse(arguments, {layer: functools.partial(note, layer) for layer in layers})
    stages = [stage for _, stage in by_input.values()]
    if stages and len(last := stages[-1].layers) == 1:
        stages[-1] = Stage(last, _is_last_term(block, last[0], arguments, main_tensor(output)))
    return stages


def trace_stages(
    model: nn.Module,
    layers: Mapping[str, list[str]],
    call: Callable[[], Any],
    device: torch.device | None,
) -> dict[str, list[Stage]]:
    """`layers` are by block. Those that the call reaches just once are in the result."""
    calls = Counter[str]()
    counters = {
        layer: lambda *_, layer=layer: calls.update([layer])
        for own in layers.values()
        for layer in own
    }
    found, turns = {}, in_lockstep(model, layers, [Run(call)])
    with watching(model, counters), contextlib.closing(turns):
        for name, (run,) in turns:
            with Block(model, name, device) as block:
                before = calls.copy()
                found[name] = _stages_of(block, layers[name], run.arguments)
                calls.subtract(calls - before)
                output = block.output_for(run)
            run.resume(output)
    return {
        name: [s for s in stages if all(calls[layer] == 1 for layer in s.layers)][:_MOST_STAGES]
        for name, stages in found.items()
    }
