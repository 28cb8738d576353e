"""Fitting a weight to give the dense model's outputs from the quantized model's inputs."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibblemm.torch._blocks import Block, main_tensor
from nibblemm.torch._dense import dense_matrix
from nibblemm.torch._inputs import Seen, seen_in, sum_of_outer_products
from nibblemm.torch._lockstep import Arguments
from nibblemm.torch._stages import Stage

_MOST_DRIFT = 0.75
"""Of a row's size. Rows further apart are of different tokens, as after a random mask."""
_RIDGE = 0.05
"""Of each column's variance. K / tokens is added, since few tokens let a fit follow noise."""


class Pair(NamedTuple):
    """One sample at a block."""

    ours: Arguments
    dense: Arguments
    dense_output: Any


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
    drift = dense - ours
    sizes = (torch.linalg.vector_norm(t, dim=-1, dtype=torch.float32) for t in (drift, dense))
    return drift.where((next(sizes) < _MOST_DRIFT * next(sizes))[..., None], 0)


class Teacher:
    """Runs a block as it was before any of its stages was quantized."""

    def __init__(self, block: Block, stages: list[Stage], pairs: list[Pair]) -> None:
        self._block, self._pairs = block, pairs
        layers = {name: block.model.get_submodule(name) for s in stages for name in s.layers}
        self._dense = {name: (layer, dense_matrix(layer)) for name, layer in layers.items()}

    @contextlib.contextmanager
    def _dense_again(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name, (old, matrix) in self._dense.items():
                if (layer := self._block.model.get_submodule(name)) is not old:
                    parameters: Any = layer._parameters
                    undo.callback(parameters.update, weight=parameters["weight"])
                    parameters["weight"] = matrix
            yield

    def _compare(self, stage: Stage, pair: Pair) -> tuple[Tensor | None, Tensor | None]:
        """The stage's X, and the drift that it can mend."""
        block, layer = self._block, stage.layers[0]
        if stage.is_last_term:
            xs: list[Tensor] = []
            output = block.rehearse(pair.ours, {layer: lambda x, *_: xs.append(x)})
            return next(iter(xs), None), _drift(*map(main_tensor, (output, pair.dense_output)))
        x = block.input_of(layer, pair.ours)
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
