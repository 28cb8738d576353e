"""How a model orders the values of a stack, which is always [E, N, K] with the gate first."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Its methods take a whole stack, or one expert."""

    is_transposed: bool = False
    is_interleaved: bool = False
    """Whether the gate has the even outputs, and up the odd ones."""

    def turned(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A stack's shape from that of the model's parameter, or the reverse."""
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else tuple(shape)

    def to_stack(self, dense: Tensor) -> Tensor:
        return self.separated(dense.mT if self.is_transposed else dense, -2)

    def to_model(self, dense: Tensor) -> Tensor:
        dense = self.interleaved(dense, -2)
        return dense.mT.contiguous() if self.is_transposed else dense

    def separated(self, values: Tensor, dim: int) -> Tensor:
        """From the model's order of outputs, along the negative `dim`, to the stack's."""
        if not self.is_interleaved:
            return values
        return torch.cat(values.unflatten(dim, (-1, 2)).unbind(dim), dim)

    def interleaved(self, values: Tensor, dim: int) -> Tensor:
        """The inverse of `separated`."""
        if not self.is_interleaved:
            return values
        return torch.stack(values.chunk(2, dim), dim).flatten(dim - 1, dim)


PLAIN = Layout()
