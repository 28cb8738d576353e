"""GGUF's quantized matrices and stacks of experts. It needs the `gguf` package."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibblemm._container import FilePath
from nibblemm._files import blaming
from nibblemm._weight import Weight, stack
from nibblemm.checkpoints._gguf_file import read_file
from nibblemm.checkpoints._gguf_types import SCHEMES, decode

UNQUANTIZED = ("F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64")


def from_bytes(kind: str, data: NDArray[np.uint8], k: int) -> Weight:
    """From the rows [N, bytes] of a matrix, or [E, N, bytes] of a stack."""
    if data.ndim not in (2, 3):
        raise ValueError(f"it has {data.ndim} axes; a weight has 2, and a stack of experts 3")
    if data.ndim == 2:
        return decode(kind, data, k)
    return stack(decode(kind, expert, k) for expert in data)


def read(tensor: Any) -> Weight:
    """One of the `tensors` of a little-endian `gguf.GGUFReader`. Rows keep the file's order."""
    with blaming(tensor.name):
        return from_bytes(tensor.tensor_type.name, np.asarray(tensor.data), int(tensor.shape[0]))


def load(
    path: FilePath, names: Iterable[str] | None = None, device: Any = "cpu"
) -> dict[str, Weight]:
    """A file's weights by name, on `device` as for `nibblemm.load`. Any part of a split
    model stands for them all.

    Each of `names` must be readable. Without them it reads all that it can, passes over tensors
    that are not quantized, and warns of quantized ones that it leaves.
    """
    with blaming(path):
        tensors = read_file(path).tensors
        if names is None:
            names, left = [], []
            for name, kind, shape, _ in tensors.values():
                if kind in SCHEMES and len(shape) in (2, 3):
                    names.append(name)
                elif kind not in UNQUANTIZED:
                    left.append(f"{name} ({kind}, {len(shape)} axes)")
            if left:
                message = f"{path}: {len(left)} quantized tensors are not read, such as {left[0]}"
                warnings.warn(message, stacklevel=2)
        weights = {}
        for name in names:
            if name not in tensors:
                raise ValueError(f"it has no tensor {name}")
            _, kind, shape, data = tensors[name]
            with blaming(name):
                weights[name] = from_bytes(kind, data, shape[-1]).to(device)
        return weights
