"""Quantizing a model block by block, each layer under the Hessian of its inputs."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import nn

from nibblemm.torch._blocks import Block, owner_of, places_by_block
from nibblemm.torch._guide import Guide
from nibblemm.torch._inputs import ExpertInputs, LayerInputs
from nibblemm.torch._lockstep import Arguments, Run, in_lockstep
from nibblemm.torch._refit import Teacher
from nibblemm.torch._samples import Samples, batches_of, call_with, copied, inferring
from nibblemm.torch._stages import Stage, trace_stages

Quantize = Callable[[str, Guide], None]


def observe(block: Block, places: list[str], given: Iterable[Arguments]) -> dict[str, Guide]:
    """All the places in one pass, however often each is reached."""
    layers, guides, watchers = LayerInputs(), {}, dict[str, Any]()
    experts = functools.cache(lambda owner: ExpertInputs(block.model.get_submodule(owner)))
    for place in places:
        if (owner := owner_of(block.model, place)) == place:
            watchers[owner] = functools.partial(layers.add, place)
            guides[place] = Guide(lambda _, place=place: layers.seen.get(place))  # type: ignore[misc]
        else:
            watchers[owner] = experts(owner).add
            guides[place] = Guide(functools.partial(experts(owner).seen, place.rpartition(".")[2]))
    for arguments in given if places else ():
        block.rehearse(arguments, watchers)
    return guides


def _quantize_stage(teacher: Teacher, stage: Stage, quantize: Quantize) -> None:
    seen, refit = teacher.observe(stage)
    for layer in stage.layers:
        quantize(layer, Guide(lambda _: seen, refit))


def _quantize_block(
    block: Block,
    places: list[str],
    stages: list[Stage],
    runs: list[Run],
    quantize: Quantize,
    is_last: bool,
) -> None:
    """Then it resumes the runs, unless no block is left. A head's outputs are too large to keep."""
    ours = {run.sample: copied(run.arguments, block.device) for run in runs if not run.is_dense}
    teacher = Teacher(block, stages)
    outputs = {}
    for run in (run for run in runs if run.is_dense):
        output = teacher.output_for(run, ours.get(run.sample))
        outputs[run] = None if is_last else output
    for stage in stages if ours.keys() == {run.sample for run in outputs} else ():
        _quantize_stage(teacher, stage, quantize)
        places = [place for place in places if place not in stage.layers]
    for place, guide in observe(block, places, ours.values()).items():
        quantize(place, guide)
    for run in () if is_last else runs:
        run.resume(outputs.pop(run) if run.is_dense else block.output_for(run))


def calibrate(
    model: nn.Module,
    places: Iterable[str],
    refitted: Container[str],
    samples: Samples,
    device: torch.device | None,
    quantize: Quantize,
) -> None:
    """Calls `quantize` for each place. A block's inputs come from blocks that are done already.

    Each sample also runs through the dense blocks, for the layers that may be `refitted`.
    """
    by_block = places_by_block(model, places)
    layers = {name: [p for p in own if p in refitted] for name, own in by_block.items()}
    with inferring(model):
        batches = batches_of(model, samples, device)
        stages = trace_stages(model, layers, call_with(model, batches[0]), device)
        kinds = (False, True) if any(stages.values()) else (False,)
        runs = [
            Run(call_with(model, batch), sample, is_dense)
            for sample, batch in enumerate(batches)
            for is_dense in kinds
        ]
        with contextlib.closing(in_lockstep(model, by_block, runs)) as turns:
            for name, waiting in turns:
                with Block(model, name, device) as block:
                    own = by_block.pop(name), stages.get(name, [])
                    _quantize_block(block, *own, waiting, quantize, is_last=not by_block)
    for place in (place for left in by_block.values() for place in left):
        quantize(place, Guide())
