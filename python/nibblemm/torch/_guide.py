"""What calibration tells the quantizer of one place, and what it notes of the result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nibblemm._hessian import Hessian
from nibblemm._weight import Weight
from nibblemm.torch._inputs import Seen
from nibblemm.torch._linear import quantize_matrix
from nibblemm.torch._refit import Refit


def quantize_under(hessian: Hessian | None, dense: Tensor, scheme: str, **options: Any) -> Weight:
    """A rotated 4-bit X is smoothed too, which halves its error. The factors follow from X alone,
    so that layers which share it can be joined."""
    if scheme.startswith("w4a4-h"):
        variances = hessian.matrix.diagonal() if hessian else torch.ones(dense.shape[1])
        options["smoothing"] = ((variances.min() / variances) ** 0.25).clamp(2**-16).float()
    return quantize_matrix(dense, scheme, hessian=hessian, **options)


class Guide:
    """`seen` gives the inputs of an expert, or of expert 0 for a layer."""

    def __init__(
        self, seen: Callable[[int], Seen | None] = lambda _: None, refit: Refit | None = None
    ) -> None:
        self.seen, self._refit = seen, refit
        self.notes: dict[int, str] = {}
        self._squares: dict[int, tuple[float, float]] = {}

    def quantize(self, dense: Tensor, scheme: str, expert: int, **options: Any) -> Weight:
        seen, dense = self.seen(expert), dense.detach()
        if note := seen.shortfall if seen else "the samples never reach it":
            self.notes[expert] = note
        elif self._refit:
            dense = self._refit.applied(dense)
        weight = quantize_under(seen.factored if seen else None, dense, scheme, **options)
        if not (seen and seen.factored):
            return weight
        with torch.autocast(dense.device.type, enabled=False):
            parts = weight.dequantize() - dense.float(), dense.float()
            error, size = (float((part @ seen.hessian * part).sum()) for part in parts)
        self._squares[expert] = error, size
        return weight

    def error(self) -> float | None:
        """Of the outputs on the samples, relative to their size."""
        error, size = (sum(each[i] for each in self._squares.values()) for i in range(2))
        return (max(error, 0) / size) ** 0.5 if size > 0 else None
