"""GGUF tensors of type Q4_0, Q8_0 and IQ4_NL, through the `gguf` package."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from nibblemm._container import FilePath
from nibblemm._files import blaming
from nibblemm._weight import Weight
from nibblemm.checkpoints._gguf_types import SCHEMES, decode

_UNQUANTIZED = ("F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64")


def read(tensor: Any) -> Weight:
    """One of the `tensors` of a little-endian `gguf.GGUFReader`. Rows keep the file's order."""
    with blaming(tensor.name):
        if len(tensor.shape) != 2:
            raise ValueError(f"it has {len(tensor.shape)} axes; a weight has 2")
        return decode(tensor.tensor_type.name, np.asarray(tensor.data), int(tensor.shape[0]))


def load(
    path: FilePath, names: Iterable[str] | None = None, device: Any = "cpu"
) -> dict[str, Weight]:
    """A file's weights by name, on `device` as for `nibblemm.load`.

    Each of `names` must be readable. Without them it reads all that it can, passes over tensors
    that are not quantized, and warns of quantized ones that it leaves.
    """
    from gguf import GGUFReader

    with blaming(path):
        try:
            reader = GGUFReader(path)
        except (IndexError, KeyError, OverflowError, ValueError) as error:
            raise ValueError(f"it is not a whole GGUF file: {error}") from None
        if reader.byte_order != "I":
            raise ValueError("it is big-endian, which is not supported")
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        if names is None:
            names, left = [], []
            for name, tensor in tensors.items():
                kind = tensor.tensor_type.name
                if kind in SCHEMES and len(tensor.shape) == 2:
                    names.append(name)
                elif kind not in _UNQUANTIZED:
                    left.append(f"{name} ({kind}, {len(tensor.shape)} axes)")
            if left:
                message = f"{path}: {len(left)} quantized tensors are not read, such as {left[0]}"
                warnings.warn(message, stacklevel=2)
        weights = {}
        for name in names:
            if name not in tensors:
                raise ValueError(f"it has no tensor {name}")
            weights[name] = read(tensors[name]).to(device)
        return weights
