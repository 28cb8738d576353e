"""This rank's shard of a loaded tensor.

vLLM's loaders know how each kind of layer is cut and joined, but only for dense tensors. So they
get a *tracer*, which numbers the rows or the columns, and the quantized ones follow its numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm._torch.places import FLOAT_DTYPES
from nibblemm._weight import Weight, wrap
from nibblemm.torch._cuts import take_rows
from nibblemm.torch._views import View

Loader = Callable[[Tensor, Tensor], object]
"""Copies a loaded tensor's shard into a parameter."""


def _trace(load: Loader, axis: int, whole: int, local: int) -> Tensor:
    """For each local place along `axis`, its index in the loaded tensor, or else -1."""
    shape = (-1, 1) if axis == 0 else (1, -1)
    numbers = torch.arange(1, whole + 1, dtype=torch.float64, device="cpu")  # padding gets 0
    target: Any = nn.Parameter(numbers.new_zeros(local).view(shape), requires_grad=False)
    target.output_dim, target.input_dim = 0, 1
    load(target, numbers.view(shape))
    found = target.flatten()
    if not torch.isin(found[found != 0], numbers).all():
        raise ValueError("the model does more to it than to move its rows")
    return found.long() - 1


def traced_rows(load: Loader, loaded_rows: int, local_rows: int) -> tuple[int, Tensor]:
    """The first local row that a tensor fills, and those of its own rows that go there."""
    sources = _trace(load, 0, loaded_rows, local_rows)
    places = (sources >= 0).nonzero().flatten()
    if len(places) and places[-1] - places[0] >= len(places):
        raise ValueError("the model scatters its rows among those of another layer")
    return int(places[0]) if len(places) else 0, sources[places]


def traced_rank(load: Loader, columns: int, local_columns: int) -> int:
    """Which of the equal shares of K this rank holds."""
    sources = _trace(load, 1, columns, local_columns)
    rank = int(sources[0]) // local_columns
    if not torch.equal(sources, torch.arange(local_columns, device="cpu") + rank * local_columns):
        raise ValueError("the model cuts its columns into other than equal shares")
    return rank


def matrix_of(loaded: Tensor, source: Any) -> Any:
    """A `Weight` wherever `loaded` holds a quantized one's rows, and else `loaded` itself.

    `source` is the quantized tensor that the model made it of, if there is one.
    """
    if loaded.ndim != 2 or loaded.dtype not in FLOAT_DTYPES:
        kind = f"{loaded.dtype} {[*loaded.shape]}"
        raise ValueError(f"it is {kind}, but the checkpoint has no scales for it")
    if isinstance(loaded, View) and (fmt := loaded._storage.format):
        start, column = divmod(int(loaded.storage_offset()), fmt.k)
        if loaded.shape[1] == fmt.k and loaded.is_contiguous() and not column:
            whole, rows = wrap(fmt, loaded._storage.values), loaded.shape[0]
            return whole if rows == fmt.n else take_rows(whole, torch.arange(rows) + start)
    found = None if source is None else _recovered(loaded, source)
    return loaded if found is None else wrap(found._format, found._packed)


def _recovered(changed: Tensor, source: Any) -> Weight | None:
    """Some models reorder the rows of a weight before they load it, or take it for a Conv1D's and
    transpose it. That gives dense values, for which this finds the codes again."""
    dense, changed = source.dequantize(source.dtype).to(changed.dtype), changed.to(source.device)
    if torch.equal(changed.T, dense):
        return source
    if changed.shape[1] != dense.shape[1]:
        return None
    kinds = torch.cat([dense, changed]).unique(dim=0, return_inverse=True)[1]
    row_of_kind = torch.full_like(kinds, -1)
    row_of_kind[kinds[: len(dense)]] = torch.arange(len(dense), device=kinds.device)
    rows = row_of_kind[kinds[len(dense) :]]
    return take_rows(source, rows) if (rows >= 0).all() else None
