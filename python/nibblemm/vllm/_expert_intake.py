"""Loading one layer's experts: from the matrices that arrive to the two stacks of this rank."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nibblemm._weight import Weight, concat, stack
from nibblemm.torch._cuts import (
    byte_members,
    column_members,
    columns_sharing_a_scale,
    take_columns,
    take_rows,
)
from nibblemm.torch._layers import fitted
from nibblemm.torch._layout import Layout
from nibblemm.torch._linear import quantize_matrix
from nibblemm.torch._stacks import alike

GATE, UP, GATE_UP, DOWN = "w1", "w3", "w13", "w2"
"""An expert's matrices, as vLLM calls them."""
FIRST, SECOND = 0, 1
"""The stacks."""
_CHANNELS = "channels"


def _stacked(experts: list[Weight]) -> Weight:
    experts = alike(experts)
    if len({w._format.members["scales"].dtype for w in experts}) > 1:  # some needed fp32
        plain = ((w.scheme, byte_members(w) | {"scales": w.scales().float()}) for w in experts)
        experts = [Weight.from_codes(scheme=scheme, **members) for scheme, members in plain]
    return stack(experts)


@dataclass
class ExpertIntake:
    experts: int
    hidden: int
    width: int
    """An equal share of the channels between an expert's two products."""
    rank: int
    ranks: int
    is_gated: bool
    has_bias: bool
    layout: Layout
    """Of dense values for the first stack."""
    device: torch.device
    dtype: torch.dtype
    schemes: list[str]
    """Of the stacks, for matrices that arrive dense."""
    search: bool
    is_stacked: bool = False
    """Whether the experts come as quantized stacks, and their biases with them."""
    pieces: dict[tuple[str | int, int], Any] = field(default_factory=dict)
    """For each expert: its finished share of a stack, and what waits to become one."""

    def __post_init__(self) -> None:
        self.share = slice(self.rank * self.width, (self.rank + 1) * self.width)

    def add(self, part: str, expert: int, matrix: Weight | Tensor) -> None:
        """`matrix` is not yet cut among the ranks."""
        whole = self.width * self.ranks
        part = GATE_UP if part == GATE and not self.is_gated else part
        rows = 2 * whole if part == GATE_UP and self.is_gated else whole
        wanted = [self.hidden, whole] if part == DOWN else [rows, self.hidden]
        if (shape := [*matrix.shape]) != wanted:
            raise ValueError(f"an expert is {shape} in the checkpoint, but {wanted} in the model")
        if isinstance(matrix, Weight):
            self._add_quantized(part, expert, matrix)
        else:
            self._add_dense(part, expert, matrix)

    def _add_dense(self, part: str, expert: int, matrix: Tensor) -> None:
        if part == DOWN:
            self.quantize(SECOND, expert, matrix[:, self.share])
            return
        self.pieces[part, expert] = matrix[self.share].clone()  # some loaders reuse their buffers
        if halves := self._take_first(expert):
            self.quantize(FIRST, expert, torch.cat(halves))

    def quantize(self, which: int, expert: int, share: Tensor) -> None:
        if not self.schemes:
            raise ValueError("it is quantized in the checkpoint, but an expert came dense")
        share = share.to(self.device, self.dtype)
        share = self.layout.to_stack(share) if which == FIRST else share
        scheme = fitted(self.schemes[which], share.shape[1])
        self.pieces[which, expert] = quantize_matrix(share.contiguous(), scheme, search=self.search)

    def add_random(self) -> None:
        shapes = ((1 + self.is_gated) * self.width, self.hidden), (self.hidden, self.width)
        for expert in range(self.experts):
            for which, shape in enumerate(shapes):
                self.quantize(which, expert, torch.randn(shape, device=self.device) / 1000)

    def _add_quantized(self, part: str, expert: int, w: Weight) -> None:
        """Under act-order, a rank's share of down takes channels from all over the expert. The rank
        computes just those, so gate and up are cut only once down has come."""
        if part != DOWN:
            self.pieces[part, expert] = w
        elif self.ranks == 1:
            self.pieces[SECOND, expert] = w
        else:
            self.pieces[SECOND, expert], channels = self._cut(w)
            if channels is None:
                channels = torch.arange(self.share.start, self.share.stop, device="cpu")
            elif self.has_bias:
                raise ValueError("experts with both a bias and a permutation cannot be cut")
            self.pieces[_CHANNELS, expert] = channels
        if (SECOND, expert) in self.pieces and (halves := self._take_first(expert)):
            self.pieces[FIRST, expert] = self._joined(expert, halves)

    def _cut(self, down: Weight) -> tuple[Weight, Tensor | None]:
        """As `take_columns`. Where equal shares would cut a group, some ranks take a group more."""
        fmt = down._format
        group = columns_sharing_a_scale(fmt)
        groups = -(-fmt.k // group) if group else 0
        must_be_equal = fmt.hadamard or (self.has_bias and not self.is_stacked)
        if must_be_equal or groups < self.ranks or self.width % group == 0:
            return take_columns(down, self.rank, self.ranks)
        first, end = (groups * rank // self.ranks for rank in (self.rank, self.rank + 1))
        self.share = slice(first * group, min(end * group, fmt.k))
        plain = column_members(down, self.share)
        channels = plain.pop("perm", None)
        return Weight.from_codes(scheme=down.scheme, **plain), channels

    def _take_first(self, expert: int) -> list[Any]:
        """Nothing, until all of the expert's first product has come."""
        for parts in ([GATE_UP], [GATE, UP]):
            if all((part, expert) in self.pieces for part in parts):
                return [self.pieces.pop((part, expert)) for part in parts]
        return []

    def _joined(self, expert: int, halves: list[Weight]) -> Weight:
        if (rows := self.pieces.pop((_CHANNELS, expert), None)) is not None:
            if self.is_gated and len(halves) == 1:
                rows = torch.cat([rows, rows + self.width * self.ranks])
            halves = [take_rows(half, rows) for half in halves]
        try:
            return concat(alike(halves)) if len(halves) > 1 else halves[0]
        except ValueError as refusal:
            raise ValueError(f"an expert's gate and up must be one product: {refusal}") from None

    def is_whole(self) -> bool:
        each = reversed(range(self.experts))
        return all((which, e) in self.pieces for e in each for which in (FIRST, SECOND))

    def stacks(self) -> list[Weight]:
        return [
            _stacked([self.pieces.pop((which, e)) for e in range(self.experts)])
            for which in (FIRST, SECOND)
        ]
