"""Joining, splitting and reordering quantized layers as transformers does dense ones.

The conversion runs on a *tracer*, a matrix of two columns that numbers its elements. Where that
shows whole rows to move, the quantized rows follow, with their codes unchanged.
"""

import itertools

import torch
from torch import Tensor

from nibblemm import stack
from nibblemm._weight import Weight, concat
from nibblemm.torch._cuts import take_rows
from nibblemm.torch._stacks import alike


def tracers(weights: dict[str, Weight]) -> dict[str, Tensor]:
    counts = [weight.shape[0] for weight in weights.values()]
    numbers = torch.arange(2 * sum(counts), dtype=torch.float64, device="cpu").view(-1, 2)
    return dict(zip(weights, numbers.split(counts), strict=True))


def _taken(rows: Tensor, weights: list[Weight], starts: Tensor) -> Weight:
    """`rows` counts through all the weights. Only those that it meets are joined."""
    owners = torch.bucketize(rows, starts, right=True) - 1
    used, positions = owners.unique(return_inverse=True)
    sizes = starts.diff()[used]
    rows = rows - starts[owners] + (sizes.cumsum(0) - sizes)[positions]
    joined = concat(weights[i] for i in used.tolist())
    is_whole = torch.equal(rows, torch.arange(joined.shape[0], device="cpu"))
    return joined if is_whole else take_rows(joined, rows)


def follow(traced: Tensor, weights: dict[str, Weight]) -> Weight:
    """The weight or the stack that a conversion makes of `weights`, given what it made of their
    tracers."""
    rows = traced[..., 0].long() // 2
    is_moved = torch.equal(traced, torch.stack([2 * rows, 2 * rows + 1], -1).to(traced.dtype))
    if not is_moved or traced.ndim not in (2, 3):
        raise ValueError("transformers makes it of quantized layers by more than moving their rows")
    parts = alike(list(weights.values()))
    starts = torch.tensor([0, *itertools.accumulate(w.shape[0] for w in parts)], device="cpu")
    if traced.ndim == 2:
        return _taken(rows, parts, starts)
    return stack([_taken(expert, parts, starts) for expert in rows])
