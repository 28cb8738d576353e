"""The blocks of GGUF's quantized types, as weights with the same codes and the same values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nibblemm._weight import Weight

Bytes = NDArray[np.uint8]
"""The last axis runs along a block, or along one of its fields."""
Members = dict[str, Any]

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _halves(data: Bytes) -> NDArray[np.float16]:
    return data.copy().view("<f2")


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` of bytes gives the lowest field of all its bytes, then the next, and so on."""
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return ((runs >> shifts) & np.uint8((1 << bits) - 1)).reshape(*data.shape[:-1], -1)


def _five_bits(data: Bytes) -> Bytes:
    return _fields(data[..., 4:], 4, 16) | _fields(data[..., :4], 1, 1) << np.uint8(4)


def _q4_0(block: Bytes) -> Members:
    return {"scales": _halves(block[..., :2]), "codes": _fields(block[..., 2:], 4, 16)}


def _q5_0(block: Bytes) -> Members:
    return {"scales": _halves(block[..., :2]), "codes": _five_bits(block[..., 2:]) + (128 - 16)}


def _q8_0(block: Bytes) -> Members:
    return {"scales": _halves(block[..., :2]), "codes": block[..., 2:] ^ 0x80}


def _with_minimum(block: Bytes) -> Members:
    """Q4_1 and Q5_1, which add what we subtract."""
    data = block[..., 4:]
    codes = _fields(data, 4, 16) if data.shape[-1] == 16 else _five_bits(data)
    return {"scales": _halves(block[..., :2]), "zeros": -_halves(block[..., 2:4]), "codes": codes}


def _q4_k(block: Bytes) -> Members:
    """Twelve bytes hold eight scales and eight offsets, of six bits each."""
    members = {"codes": _fields(block[..., -128:], 4, 32)}
    for name, first, rest in zip(
        ("scales", "zeros"),
        np.split(block[..., 4:12], 2, -1),
        np.split(_fields(block[..., 12:16], 4, 4), 2, -1),
        strict=True,
    ):
        members[name] = np.concatenate([first & 63, rest | first >> 6 << 4], -1)
    return members | {"super_scales": np.tile(_halves(block[..., :4]), 2)}


def _q5_k(block: Bytes) -> Members:
    members = _q4_k(block)
    members["codes"] |= _fields(block[..., 16:48], 1, 32) << 4
    return members


def _q6_k(block: Bytes) -> Members:
    codes = _fields(block[..., :128], 4, 64) | _fields(block[..., 128:192], 2, 32) << 4
    factors = np.tile(_halves(block[..., 208:]), 2)
    return {"codes": codes, "scales": block[..., 192:208], "super_scales": factors}


def _iq4_xs(block: Bytes) -> Members:
    steps = _fields(block[..., 4:8], 4, 1) | _fields(block[..., 2:4], 2, 1) << 4
    scales = _halves(block[..., :2]) * (steps.astype(np.float32) - 32)
    return {"scales": scales, "codes": _fields(block[..., 8:], 4, 16)}


def _mxfp4(block: Bytes) -> Members:
    return {"scales": block[..., :1], "codes": _fields(block[..., 1:], 4, 16)}


class _Type(NamedTuple):
    scheme: str
    columns: int
    size: int
    """Of a block, in bytes."""
    split: Callable[[Bytes], Members]


_TYPES = {
    "Q4_0": _Type("w4a16-g32", 32, 18, _q4_0),
    "Q4_1": _Type("q4_1", 32, 20, _with_minimum),
    "Q5_0": _Type("w8a16-g32", 32, 22, _q5_0),
    "Q5_1": _Type("q5_1", 32, 24, _with_minimum),
    "Q8_0": _Type("w8a16-g32", 32, 34, _q8_0),
    "Q4_K": _Type("q4_k", 256, 144, _q4_k),
    "Q5_K": _Type("q5_k", 256, 176, _q5_k),
    "Q6_K": _Type("q6_k", 256, 210, _q6_k),
    "IQ4_NL": _Type("lut4-g32", 32, 18, _q4_0),
    "IQ4_XS": _Type("lut4-g32", 256, 136, _iq4_xs),
    "MXFP4": _Type("mxfp4", 32, 17, _mxfp4),
}
SCHEMES = {kind: about.scheme for kind, about in _TYPES.items()}


def decode(kind: str, rows: Bytes, k: int) -> Weight:
    """The weight [N, k] whose rows have these bytes, in the type named `kind`."""
    if kind not in _TYPES:
        raise ValueError(f"its type is {kind}; supported: {', '.join(_TYPES)}")
    scheme, columns, size, split = _TYPES[kind]
    if k % columns or rows.shape[-1] != k // columns * size:
        raise ValueError(f"its rows have {rows.shape[-1]} bytes, which in {kind} is not K = {k}")
    members = split(rows.reshape(len(rows), -1, size))
    members = {name: member.reshape(len(rows), -1) for name, member in members.items()}
    return Weight.from_codes(scheme=scheme, table=_IQ4 if "IQ4" in kind else None, **members)
