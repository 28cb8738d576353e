"""Joining, splitting and reordering quantized layers as transformers does dense ones.

The conversion runs on a *tracer*, a matrix of two columns that numbers its elements. Where that
shows whole rows to move, the quantized rows follow, with their codes unchanged.
"""

import torch
from torch import Tensor

from nibblemm._weight import Weight, concat
from nibblemm.torch._cuts import take_rows


def tracers(weights: dict[str, Weight]) -> dict[str, Tensor]:
    counts = [weight.shape[0] for weight in weights.values()]
    numbers = torch.arange(2 * sum(counts), dtype=torch.float64, device="cpu").view(-1, 2)
    return dict(zip(weights, numbers.split(counts), strict=True))


def follow(traced: Tensor, weights: dict[str, Weight]) -> Weight:
    """The weight that a conversion makes of `weights`, given what it made of their tracers."""
    rows = traced.flatten()[::2].long() // 2
    if not torch.equal(traced, torch.stack([2 * rows, 2 * rows + 1], 1).to(traced.dtype)):
        raise ValueError("transformers makes it of quantized layers by more than moving their rows")
    return take_rows(concat(weights.values()), rows)
