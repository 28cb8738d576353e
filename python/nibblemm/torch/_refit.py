"""Fitting a weight to give the dense model's outputs from the quantized model's inputs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibblemm.torch._blocks import Block, main_tensor, watching
from nibblemm.torch._dense import dense_matrix
from nibblemm.torch._inputs import Seen, seen_in, sum_of_outer_products
from nibblemm.torch._lockstep import Arguments, Run
from nibblemm.torch._samples import copied
from nibblemm.torch._stages import Stage

_MOST_DRIFT = 0.75
"""Of a row's size. Rows further apart are of different tokens, as after a random mask."""
_RIDGE = 0.05
"""Of each column's variance. K / tokens is added, since few tokens let a fit follow noise."""
_KEPT_BYTES = 1 << 30


class _Pair(NamedTuple):
    """One sample at a block."""

    ours: Arguments
    dense: Arguments
    dense_output: Tensor | None
    """If a stage needs it."""
    dense_inputs: dict[str, Tensor]
    """Of those layers for which there was room. The others cost a further run."""


class Refit(NamedTuple):
    change: Tensor
    """Takes a row of X to what it lacks, or to what the block's output lacks."""
    is_of_output: bool

    def applied(self, dense: Tensor) -> Tensor:
        with torch.autocast(dense.device.type, enabled=False):
            change = self.change if self.is_of_output else dense.float() @ self.change
        fitted = (dense + change).to(dense.dtype)
        return fitted if fitted.isfinite().all() else dense


def _drift(ours: Tensor | None, dense: Tensor | None) -> Tensor | None:
    if ours is None or dense is None or ours.shape != dense.shape:
        return None
    dense = dense.to(ours.device)
    drift = dense - ours
    norm = functools.partial(torch.linalg.vector_norm, dim=-1, keepdim=True, dtype=torch.float32)
    return drift.where(norm(drift) < _MOST_DRIFT * norm(dense), 0)


class Teacher:
    """Runs a block as it was before any of its stages was quantized."""

    def __init__(self, block: Block, stages: list[Stage]) -> None:
        self._block, self._pairs, self._room = block, list[_Pair](), _KEPT_BYTES
        self._compared = [stage.layers[0] for stage in stages if not stage.is_last_term]
        self._needs_output = any(stage.is_last_term for stage in stages)
        layers = {name: block.model.get_submodule(name) for s in stages for name in s.layers}
        self._dense = {name: (layer, dense_matrix(layer)) for name, layer in layers.items()}

    def output_for(self, run: Run, ours: Arguments | None) -> Any:
        """Of the dense model's run. `ours` are the quantized model's arguments for that sample."""
        given, inputs = copied(run.arguments, self._block.device), {}

        def keep(layer: str, x: Tensor, *_: Any) -> None:
            if x.nbytes <= self._room and layer not in inputs:
                inputs[layer], self._room = x.clone(), self._room - x.nbytes

        with watching(self._block.model, {n: functools.partial(keep, n) for n in self._compared}):
            output = self._block.output_for(run)
        if ours is not None:
            wanted = main_tensor(output) if self._needs_output else None
            self._pairs.append(_Pair(ours, given, wanted, inputs))
        return output

    @contextlib.contextmanager
    def _dense_again(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name, (old, matrix) in self._dense.items():
                if (layer := self._block.model.get_submodule(name)) is not old:
                    parameters: Any = layer._parameters
                    undo.callback(parameters.update, weight=parameters["weight"])
                    parameters["weight"] = matrix
            yield

    def _compare(self, stage: Stage, pair: _Pair) -> tuple[Tensor | None, Tensor | None]:
        """The stage's X, and the drift that it can mend."""
        block, layer = self._block, stage.layers[0]
        if stage.is_last_term:
            xs: list[Tensor] = []
            output = block.rehearse(pair.ours, {layer: lambda x, *_: xs.append(x)})
            return next(iter(xs), None), _drift(main_tensor(output), pair.dense_output)
        x = block.input_of(layer, pair.ours)
        if layer in pair.dense_inputs:
            return x, _drift(x, pair.dense_inputs.pop(layer))
        with self._dense_again():
            return x, _drift(x, block.input_of(layer, pair.dense))

    def observe(self, stage: Stage) -> tuple[Seen | None, Refit | None]:
        seen, cross = None, None
        for x, drift in (self._compare(stage, pair) for pair in self._pairs):
            if x is None:
                continue
            seen = seen_in(x).plus(seen)
            if drift is not None and drift.numel() // drift.shape[-1] == x.numel() // x.shape[-1]:
                more = sum_of_outer_products(x, drift)
                cross = more if cross is None else cross + more
        if seen is None or cross is None or not cross.any():
            return seen, None
        normal = seen.hessian.double()
        normal.diagonal().mul_(1 + _RIDGE + len(normal) / seen.rows)
        change, failed = torch.linalg.solve_ex(normal, cross.double())
        return seen, None if failed else Refit(change.T.float(), stage.is_last_term)
