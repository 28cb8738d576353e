"""Formats: all that fixes a weight's bytes, except its values."""

import functools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from nibblemm import _native
from nibblemm._dtypes import F32, NAMES, SCALE_DTYPES, dtype_id

MEMBERS = (
    "codes",
    "scales",
    "zeros",
    "table",
    "perm",
    "x_scale",
    "row_scales",
    "smoothing",
    "super_scales",
)
"""The arrays of the plain form, in nmm_plain's order."""
OF_X = ("perm", "x_scale", "smoothing")
"""Those that act on X. The scheme does not tell whether a weight has them."""
SPARSE = "-s24"
SCALE_BLOCK = 128
"""The side of fp8-b128's squares."""


class Member(NamedTuple):
    dtype: int
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Format:
    key: str
    """The whole format as text, such as "w4a16-g128 4096x1024 bfloat16 perm"."""
    raw: bytes
    scheme: str
    n: int
    k: int
    group: int
    """The columns under one scale; 0 for a whole row."""
    hadamard: int
    x_code_dtype: int
    x_scale_cols: int
    quantize_x_flags: int
    """Those that it takes."""
    packed_bytes: int
    members: dict[str, Member]
    """Those that the format uses. In a stack, each has a leading axis of experts."""
    experts: int
    """0 for a matrix. A stack's bytes are those of its experts, one after another."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.experts, self.n, self.k) if self.experts else (self.n, self.k)

    @property
    def is_sparse(self) -> bool:
        return self.scheme.endswith(SPARSE)

    @property
    def tied_columns(self) -> int:
        """How many adjacent ones are rounded together: a pair, or a sparse run of four."""
        return 4 if self.is_sparse else 2 if "x2" in self.scheme else 1

    @property
    def expert(self) -> "Format":
        """That of one."""
        return self.resized(self.n, self.k)

    def resized(self, n: int, k: int, experts: int = 0) -> "Format":
        scale_dtype = self.members["scales"].dtype
        return make_format(self.scheme, n, k, F32, scale_dtype, self.members, experts)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_key, (self.key,)


def make_format(
    scheme: str,
    n: int,
    k: int,
    dense_dtype: int = F32,
    scale_dtype: int = 0,
    given: Container[str] = (),
    experts: int = 0,
) -> Format:
    """Checks a format. Without `scale_dtype`, it is the scheme's default for `dense_dtype`. It has
    those of OF_X that are `given`."""
    if not isinstance(scheme, str):
        raise TypeError(f"scheme is a {type(scheme).__name__}; it must be a name such as 'w4a8'")
    leading = (experts,) if experts else ()
    shape = "x".join(map(str, (*leading, n, k)))
    if max(abs(n), abs(k), abs(experts) << 32) >= 1 << 63:
        raise ValueError(f"the shape {shape} is out of range")
    perm, x_scale, smoothing = (name in given for name in OF_X)
    described = _native.describe_format(
        scheme, n, k, dense_dtype, scale_dtype, perm, x_scale, smoothing, experts
    )
    raw, scheme, plain = described[0], described[1], described[-1]
    members = {}
    for name, (dtype, rows, cols) in zip(MEMBERS, plain, strict=True):
        is_vector = name not in ("codes", "scales", "zeros", "super_scales") and 1 in (rows, cols)
        if dtype:
            members[name] = Member(dtype, leading + ((rows * cols,) if is_vector else (rows, cols)))
    words = [scheme, shape, NAMES[members["scales"].dtype]]
    key = " ".join(words + [name for name in OF_X if name in given])
    return Format(key, raw, scheme, n, k, *described[2:-1], members, experts)


@functools.lru_cache(maxsize=4096)
def parse_key(key: str) -> Format:
    """The inverse of Format.key."""
    try:
        scheme, shape, scale_dtype, *extras = key.split()
        *leading, n, k = map(int, shape.split("x"))
        (experts,) = leading or [0]
    except ValueError:
        raise ValueError(f"{key!r} is not a format, such as 'w4a8 64x128 float32'") from None
    if unknown := set(extras) - set(OF_X):
        raise ValueError(f"the format {key!r} has {min(unknown)!r}, which this release lacks")
    scales = dtype_id("the scale dtype", scale_dtype, SCALE_DTYPES)
    return make_format(scheme, n, k, F32, scales, extras, experts)
