"""What the gradient of a product with a stack needs."""

import torch
from torch import Tensor

from nibblemm import _plain
from nibblemm._dtypes import dtype_id
from nibblemm._torch.ops import declare, format_of


def _bounds(ends: Tensor, rows: int) -> Tensor:
    """[E + 1]: expert e has the rows from bounds[e] to bounds[e + 1]."""
    return torch.nn.functional.pad(ends.flatten().clamp(0, rows).cummax(0).values, (1, 0))


def sum_by_expert(rows: Tensor, ends: Tensor) -> Tensor:
    bounds, places = _bounds(ends, len(rows))[1:], torch.arange(len(rows), device=ends.device)
    experts = torch.searchsorted(bounds.long(), places, right=True)
    return rows.new_zeros(len(bounds) + 1, rows.shape[1]).index_add(0, experts, rows)[:-1]


def _gradient(grad: Tensor, packed: Tensor, key: str, version: int, ends: Tensor) -> Tensor:
    """It reads `ends` on the host, so that only one busy expert at a time is dense."""
    fmt, dtype = format_of(key, version), dtype_id("grad", grad.dtype)
    one, bounds = fmt.expert, _bounds(ends, len(grad)).tolist()
    result = grad.new_zeros(len(grad), fmt.k)
    for expert, rows in enumerate(map(slice, bounds, bounds[1:])):
        if rows.start < rows.stop:
            own = _plain.expert_bytes(fmt, packed, expert)
            result[rows] = grad[rows] @ _plain.dequantize(one, own, dtype)
    return result


def _fake_gradient(grad: Tensor, packed: Tensor, key: str, version: int, ends: Tensor) -> Tensor:
    return grad.new_empty(grad.shape[0], format_of(key, version).k)


declare(
    "grouped_gradient(Tensor grad, Tensor packed, str format, int version, Tensor ends) -> Tensor",
    _gradient,
    _fake_gradient,
)
