"""Putting a GGUF file's tensors into a model, once a converter has joined, split or moved them.

A converter sees a quantized tensor as a *tracer*: bytes that number its rows. Where the result is
still made of whole rows, those of the file are gathered and packed, with their codes unchanged.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nibblemm._weight import Weight
from nibblemm.checkpoints._gguf_file import Stored
from nibblemm.checkpoints.gguf import UNQUANTIZED, from_bytes
from nibblemm.torch._cuts import byte_members
from nibblemm.torch._dense import holder_of, layout_of, place_of, quantized_shape
from nibblemm.torch._slots import Slots

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_TRACER_BYTES = 16
_VALUES_AT_A_TIME = 1 << 24


def _dequantized(kind: str, data: NDArray[np.uint8], k: int, dtype: torch.dtype) -> Tensor:
    """By the `gguf` package, which knows more types than can stay packed."""
    import gguf

    rows, step = data.reshape(-1, data.shape[-1]), max(_VALUES_AT_A_TIME // k, 1)
    values = torch.empty(len(rows), k, dtype=dtype, device="cpu")
    for at in range(0, len(rows), step):
        try:
            part = gguf.dequantize(rows[at : at + step], gguf.GGMLQuantizationType[kind])
        except NotImplementedError:
            raise ValueError(f"its type is {kind}, which the gguf package cannot decode") from None
        values[at : at + step] = torch.from_numpy(part)
    return values.view(*data.shape[:-1], k)


class Tracing:
    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self._tensors = list(tensors.values())
        self._index = {name: i for i, name in enumerate(tensors)}
        counts = (math.prod(tensor.shape[:-1]) for tensor in self._tensors)
        self._starts = np.array([0, *itertools.accumulate(counts)])

    def stand_in(self, name: str) -> Tensor:
        """The values of a dense tensor or of a vector, and else a tracer."""
        i = self._index[name]
        _, kind, shape, data = self._tensors[i]
        if kind in _FLOATS:
            return torch.from_numpy(data.copy()).view(_FLOATS[kind])
        if len(shape) == 1 or kind in UNQUANTIZED:
            return _dequantized(kind, data, shape[-1], torch.float32)
        numbers = torch.arange(2 * self._starts[i], 2 * self._starts[i + 1], device="cpu")
        return numbers.view(torch.uint8).view(*shape[:-1], _TRACER_BYTES)

    def _gather(self, traced: Tensor) -> tuple[str, NDArray[np.uint8], int]:
        """The type, the bytes and the length of the rows that a tracer stands for."""
        refusal = "it is made of quantized tensors by more than moving their rows"
        if traced.shape[-1] != _TRACER_BYTES:
            raise ValueError(refusal)
        pairs = traced.contiguous().view(torch.int64).numpy()
        rows = pairs[..., 0] // 2
        if (pairs != 2 * rows[..., None] + [0, 1]).any() or rows.max() >= self._starts[-1]:
            raise ValueError(refusal)
        owners = np.searchsorted(self._starts, rows, "right") - 1
        parts = {i: self._tensors[i] for i in np.unique(owners)}
        first = next(iter(parts.values()))
        data = np.empty((*rows.shape, first.data.shape[-1]), np.uint8)
        for i, part in parts.items():
            if (part.kind, part.shape[-1]) != (first.kind, first.shape[-1]):
                each = (f"{t.name} ({t.kind}, {[*t.shape]})" for t in (first, part))
                raise ValueError(f"the model joins {' and '.join(each)}, so they must be alike")
            own = owners == i
            data[own] = part.data.reshape(-1, data.shape[-1])[rows[own] - self._starts[i]]
        return first.kind, data, first.shape[-1]

    def put(self, slots: Slots, key: str, made: Tensor, perm: Any = None) -> None:
        """`made` is what a converter made of stand-ins. A stack is [E, N, K], with the gate first.

        perm: for a tracer, the column of X that each of the file's columns multiplies.
        """
        shape = quantized_shape(slots.model, key)
        if made.dtype == torch.uint8:
            kind, data, k = self._gather(made)
            if shape and not slots.obstacle(place_of(key)):
                if (found := (*data.shape[:-1], k)) != shape:
                    raise ValueError(f"it is {[*found]}, but the model needs {[*shape]}")
                weight = from_bytes(kind, data, k).to(torch.device(slots.device))
                if perm is not None:
                    weight = Weight.from_codes(
                        scheme=weight.scheme, perm=perm, **byte_members(weight)
                    )
                slots.replace(place_of(key), weight)
                return
            made = _dequantized(kind, data, k, slots.dtype_at(key))
            made = made if perm is None else made[..., perm.argsort()]
        if made.shape == shape:
            made = layout_of(*holder_of(slots.model, key)).to_model(made)
        slots.assign(key, made.contiguous().to(slots.device))
