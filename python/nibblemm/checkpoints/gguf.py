"""GGUF tensors of type Q4_0, Q8_0 and IQ4_NL, through the `gguf` package."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from nibblemm._container import FilePath
from nibblemm._files import blaming
from nibblemm._weight import Weight

_SCHEMES = {"Q4_0": "w4a16-g32", "Q8_0": "w8a16-g32", "IQ4_NL": "lut4-g32"}
_UNQUANTIZED = ("F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64")
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_BLOCK = 32


def read(tensor: Any) -> Weight:
    """One of the `tensors` of a little-endian `gguf.GGUFReader`. Rows keep the file's order."""
    with blaming(tensor.name):
        kind = tensor.tensor_type.name
        if kind not in _SCHEMES:
            raise ValueError(f"its type is {kind}; supported: {', '.join(_SCHEMES)}")
        if len(tensor.shape) != 2:
            raise ValueError(f"it has {len(tensor.shape)} axes; a weight has 2")
        k, n = map(int, tensor.shape)
        blocks = np.asarray(tensor.data).reshape(n, k // _BLOCK, -1)
        scales, data = blocks[..., :2].copy().view("<f2")[..., 0], blocks[..., 2:]
        codes = data ^ 0x80 if kind == "Q8_0" else np.concatenate([data & 15, data >> 4], -1)
        table = _IQ4_NL if kind == "IQ4_NL" else None
        return Weight.from_codes(codes.reshape(n, k), scales, _SCHEMES[kind], table=table)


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
                if kind in _SCHEMES and len(tensor.shape) == 2:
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
