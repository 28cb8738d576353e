"""Loading one layer: from the tensors that arrive to the weights of this rank."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.parameter import ModelWeightParameter

from nibblemm._weight import Weight, concat
from nibblemm.torch._cuts import take_columns, take_rows
from nibblemm.torch._layers import fitted
from nibblemm.torch._linear import quantize_matrix
from nibblemm.vllm._shards import Loader, matrix_of, traced_rank, traced_rows


class AwaitedWeight(ModelWeightParameter):
    """Holds nothing. A model may give it a loader of its own, which `receive` then gets."""

    receive: Callable[[Loader, Tensor], None]

    @property
    def weight_loader(self) -> Callable[..., None]:
        return self._load

    @weight_loader.setter
    def weight_loader(self, loader: Callable[..., None]) -> None:
        self._weight_loader = loader

    def _load(self, param: Tensor, loaded: Tensor, *shard: Any, **named: Any) -> None:
        self.receive(lambda to, given: self._weight_loader(to, given, *shard, **named), loaded)


@dataclass
class Intake:
    whole_k: int
    k: int
    n: int
    """With any rows of padding, which follow the others."""
    real_rows: int
    device: torch.device
    dtype: torch.dtype
    scheme: str | None
    """For tensors that arrive dense."""
    search: bool
    pieces: dict[int, Weight | Tensor] = field(default_factory=dict)
    """By their first rows."""
    columns: Tensor | None = None
    """Of the whole X, if the weight needs other ranks' too."""

    def add(self, load: Loader, loaded: Tensor, source: Any) -> None:
        """`source` is the quantized tensor that the model made `loaded` of, if there is one."""
        given = matrix_of(loaded, source)
        rows, k = given.shape
        if k != self.whole_k:
            raise ValueError(f"it has K = {k} in the checkpoint, but {self.whole_k} in the model")
        if k == self.k:
            start, taken = traced_rows(load, rows, self.n)
            piece = self._rows(given, taken) if len(taken) else given[:0]
        else:
            start, piece = 0, self._columns(given, traced_rank(load, k, self.k))
        self._keep(start, piece)

    def add_random(self) -> None:
        self._keep(0, torch.randn(self.real_rows, self.k, device=self.device) / 1000)

    def _keep(self, start: int, piece: Weight | Tensor) -> None:
        if isinstance(piece, Tensor):
            piece = piece.to(self.device, self.dtype, copy=True)
            if self.scheme:
                piece = quantize_matrix(piece, fitted(self.scheme, self.k), search=self.search)
        self.pieces[start] = piece

    def _rows(self, given: Weight | Tensor, rows: Tensor) -> Weight | Tensor:
        if torch.equal(rows, torch.arange(given.shape[0], device="cpu")):
            return given
        return take_rows(given, rows) if isinstance(given, Weight) else given[rows.to(given.device)]

    def _columns(self, given: Weight | Tensor, rank: int) -> Weight | Tensor:
        if not isinstance(given, Weight):
            return given[:, rank * self.k : (rank + 1) * self.k]
        piece, self.columns = take_columns(given, rank, self.whole_k // self.k)
        return piece

    def is_whole(self) -> bool:
        end = 0
        while end in self.pieces and self.pieces[end].shape[0]:
            end += self.pieces[end].shape[0]
        if end > self.real_rows:
            raise ValueError(f"it has {end} rows in the checkpoint, but {self.real_rows} here")
        return end == self.real_rows

    def joined(self) -> list[Weight] | Tensor:
        """As few weights as the pieces' formats allow, or a dense matrix if a piece is one."""
        pieces = [self.pieces.pop(start) for start in sorted(self.pieces)]
        weights = [piece for piece in pieces if isinstance(piece, Weight)]
        if len(weights) < len(pieces):
            dense = [p.dequantize(self.dtype) if isinstance(p, Weight) else p for p in pieces]
            return torch.nn.functional.pad(torch.cat(dense), (0, 0, 0, self.n - self.real_rows))
        parts = weights[:1]
        for weight in weights[1:]:
            parts.append(weight)
            with suppress(ValueError):  # they differ in a table, or in what acts on X
                parts[-2:] = [concat(parts[-2:])]
        return parts
