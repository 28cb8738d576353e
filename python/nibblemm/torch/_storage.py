"""The memory behind a layer's weight, which its views share, and what a write does to it."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibblemm import _plain, stack
from nibblemm._format import OF_X, Format
from nibblemm._native import PACKED_VERSION
from nibblemm._quantize import quantize
from nibblemm._torch.places import FLOAT_DTYPES
from nibblemm._weight import Weight
from nibblemm.torch._layout import PLAIN, Layout

_LARGEST_LOSS = 0.1
"""Of the norm of a write's change. Rounding takes all of a small one, such as a merged LoRA's."""
_MOST_DISTURBED = 0.01
"""Of all values: those that a write leaves alone, and rounding moves. Some are equal by chance."""


def _holds(rounded: Tensor, new: Tensor, old: Tensor) -> bool:
    disturbed = (new == old) & ~torch.isclose(rounded, new, rtol=2**-8, atol=0)
    is_faithful = rounded.dist(new) <= _LARGEST_LOSS * old.dist(new)
    return bool(is_faithful and disturbed.sum() <= _MOST_DISTURBED * new.numel())


@dataclass(eq=False)
class Storage:
    format: Format | None
    """None once the weight is dense."""
    values: Tensor
    """The packed bytes, or the dense matrix."""
    dtype: torch.dtype
    layout: Layout = PLAIN
    """Of reads, writes and dense values."""
    start = 0
    """Its first row in `memory`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.turned(self.format.shape) if self.format else self.values.shape

    @property
    def memory(self) -> Tensor:
        """The tensor that holds the values, and after `fuse` perhaps those of other weights."""
        return self.values

    @property
    def is_traced(self) -> bool:
        """Whether it stands for a storage while torch compiles or exports."""
        return type(self.memory) is not Tensor

    def separate(self) -> None:
        """Makes `memory` hold its values alone."""

    def read(self) -> Tensor:
        if self.format is None:
            return self.values
        dtype = self.dtype if self.dtype in FLOAT_DTYPES else torch.float32
        dense = torch.ops.nibblemm.dequantize(self.values, self.format.key, PACKED_VERSION, dtype)
        return self.layout.to_model(dense.to(self.dtype))

    def moved(self, device: torch.device, dtype: torch.dtype) -> "Storage":
        """A copy. A cast changes only what reads give, so the scales lose no bits."""
        values = self.values.to(device, None if self.format else dtype, copy=True)
        return replace(self, values=values, dtype=dtype)

    def rewritten(self, dense: Tensor) -> "Storage":
        """A storage for `dense`, in this one's scheme if that can hold the change."""
        fmt = self.format
        if fmt and dense.shape == self.shape and dense.is_floating_point():
            old, new = self.read().to(dense.device, dense.dtype), dense.float()
            if torch.equal(old, dense):
                return replace(self, values=self.values.to(dense.device), dtype=dense.dtype)
            with suppress(ValueError):  # values that no scheme holds, such as NaN
                weight = self._quantize(fmt, self.layout.to_stack(new))
                if _holds(self.layout.to_model(weight.dequantize()), new, old.float()):
                    return Storage(weight._format, weight._packed, dense.dtype, self.layout)
        return self.made_dense(dense)

    def made_dense(self, dense: Tensor) -> "Storage":
        if self.format:
            warnings.warn(
                "a quantized weight was given values that its scheme cannot hold, so it is now "
                "dense. quantize_model quantizes it again. Capture any CUDA graph again.",
                stacklevel=1,
            )
        return Storage(None, dense.contiguous(), dense.dtype, self.layout)

    def _quantize(self, fmt: Format, dense: Tensor) -> Weight:
        kept = _plain.unpack(fmt, self.values, ("scales", "table", *OF_X))
        dtype = kept.pop("scales").dtype
        if not fmt.experts:
            return quantize(dense, fmt.scheme, scale_dtype=dtype, **kept)
        own = ({name: member[e] for name, member in kept.items()} for e in range(fmt.experts))
        pairs = zip(dense, own, strict=True)
        return stack([quantize(w, fmt.scheme, scale_dtype=dtype, **its) for w, its in pairs])

    def take(self, other: "Storage") -> None:
        """Takes the values of `other`: where they fit, at the address that captured graphs know."""
        values, mine = other.values, self.values
        if (values.dtype, values.shape) == (mine.dtype, mine.shape):
            mine.copy_(values)
        else:
            self.values = other.moved(mine.device, self.dtype).values
        self.format = other.format
