"""What calibration sees of the inputs of a layer, or of a module of experts."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nibblemm._hessian import Hessian
from nibblemm._places import place_of
from nibblemm.torch._dense import is_llama4_experts, layout_of, stack_names
from nibblemm.torch._gates import own_activation

_KEPT_ROWS, _KEPT_A_CALL = 512, 128
_MOST_UNSEEN = 0.05
"""Of an input's directions. Norms and the like leave out a few, which is worth no note."""


@dataclass
class Seen:
    hessian: Tensor
    rows: int
    some_rows: Tensor

    def plus(self, other: "Seen | None") -> "Seen":
        if other is None:
            return self
        kept = torch.cat([other.some_rows, self.some_rows])[:_KEPT_ROWS]
        return Seen(self.hessian + other.hessian, self.rows + other.rows, kept)

    @functools.cached_property
    def factored(self) -> Hessian | None:
        """None where the sums overflowed, or rounding spoilt them."""
        try:
            return Hessian(place_of("hessian", self.hessian), self.hessian, len(self.hessian))
        except ValueError:
            return None

    @property
    def shortfall(self) -> str | None:
        if not self.hessian.isfinite().all():
            return "its inputs are not finite"
        if self.rows < len(self.hessian):
            return "it saw fewer tokens than its K"
        if not self.hessian.diagonal().all():
            return "some of its columns saw only zeros"
        if not self.factored or self.factored.unseen > _MOST_UNSEEN:
            return "its Hessian is singular, or nearly"
        return None


def spread_over(rows: Tensor, count: int) -> Tensor:
    """A copy of up to `count` of them, evenly apart."""
    return rows[:: -(-len(rows) // count) or 1].clone()


def sum_of_outer_products(first: Tensor, second: Tensor) -> Tensor:
    """Over all the rows, in float32."""
    first, second = (t.reshape(-1, t.shape[-1]) for t in (first, second))
    with torch.autocast(first.device.type, enabled=False):
        if first.is_cuda and first.dtype == second.dtype and first.element_size() == 2:
            return torch.mm(first.T, second, out_dtype=torch.float32)
        return first.float().T @ second.float()


def seen_in(x: Tensor) -> Seen:
    rows = x.reshape(-1, x.shape[-1])
    return Seen(sum_of_outer_products(rows, rows), len(rows), spread_over(rows, _KEPT_A_CALL))


class LayerInputs:
    """Those of a block's linear layers. Layers that share an X share the work, and the result."""

    def __init__(self) -> None:
        self.seen: dict[str, Seen] = {}
        self._last: tuple[Tensor, int, Seen | None, Seen] | None = None

    def add(self, name: str, x: Tensor, *_: Any) -> None:
        old, last = self.seen.get(name), self._last
        if last is None or last[0] is not x or last[1] != x._version or last[2] is not old:
            self._last = last = x, x._version, old, seen_in(x).plus(old)
        self.seen[name] = last[3]


class ExpertInputs:
    """Keeps the tokens, since a Hessian for each of many experts would take far more memory."""

    def __init__(self, experts: Any) -> None:
        self._experts, self._names = experts, stack_names(experts)
        self._first = getattr(experts, self._names[0]).detach()
        self._layout = layout_of(experts, self._names[0])
        self._calls: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, x: Tensor, *routing: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        if is_llama4_experts(self._experts):  # a run of rows for each, zero where not routed
            ids = torch.arange(len(x), device=x.device) // (len(x) // len(self._first))
            used = x.any(-1)
            x, routing = x[used], (ids[used, None], x.new_ones(int(used.sum()), 1))
        self._calls.append((x.clone(), routing[0], routing[1]))

    def seen(self, stack: str, expert: int) -> Seen | None:
        """A row counts by the weight of its pick, as its error does."""
        picks = [(x, *(ids == expert).nonzero().T, weights) for x, ids, weights in self._calls]
        if not any(len(tokens) for _, tokens, _, _ in picks):
            return None
        rows = torch.cat([x[tokens] for x, tokens, _, _ in picks])
        weights = torch.cat([weights[tokens, places] for _, tokens, places, weights in picks])
        if stack == self._names[1]:
            rows = rows @ self._layout.to_stack(self._first[expert]).T.to(rows.dtype)
            if getattr(self._experts, "has_bias", False):
                bias = getattr(self._experts, f"{self._names[0]}_bias")[expert]
                rows = rows + self._layout.separated(bias, -1)
            rows = own_activation(self._experts, self._layout, rows)
        return seen_in(rows.float() * weights[:, None])
