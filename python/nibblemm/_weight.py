"""A quantized weight."""

import copy
import operator
from collections.abc import Iterable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from nibblemm import _native, _plain
from nibblemm._dtypes import E4M3, F32, I8, I32, U8, dtype_id
from nibblemm._format import SPARSE, Format
from nibblemm._place import BF16_BITS, NUMPY, Array
from nibblemm._places import destination, float_output, operand_on, place_of

_FP4_SCALES = {"mxfp4": "torch.float8_e8m0fnu", "nvfp4": "torch.float8_e4m3fn"}


class Weight:
    """An immutable [N, K] matrix: W[n, k] = (value(code[n, k]) - zero[n, g]) * scale[n, g].

    It comes from `quantize`, `Weight.from_codes`, `concat`, `stack` or `load`. Its methods give
    arrays of the kind that it was made from. A stack of experts is [E, N, K], and so each of its
    arrays has a leading axis of E.
    """

    _format: Format
    _packed: Array

    def __init__(self) -> None:
        raise TypeError("make a Weight with nibblemm.quantize or Weight.from_codes")

    @staticmethod
    def from_codes(
        codes: Array,
        scales: Array,
        scheme: str,
        zeros: Array | None = None,
        table: Any = None,
        perm: Any = None,
        *,
        x_scale: Any = None,
        row_scales: Any = None,
        smoothing: Any = None,
        super_scales: Array | None = None,
    ) -> "Weight":
        """Packs uint8 `codes` [N, K], one to a byte, with `scales` [N, groups] or [N].

        The scales keep their dtype. `zeros` is uint8, shaped like `scales`. `table`, `perm`,
        `x_scale` and `smoothing` are as for `quantize`. fp8 codes may be float8_e4m3fn too.

        FP4's scales are uint8, or the 8-bit floats with those bits. `row_scales` is nvfp4's second
        factor: [N], or one number for each matrix. For GGUF's types, `zeros` holds offsets, in the
        dtype of the scales. With `super_scales`, which is float16, both are int8.
        """
        place = place_of("codes", codes)
        n, k = matrix_shape("codes", codes)
        table = table_to_store(scheme, table, codes.ndim == 3)
        if str(scales.dtype) == _FP4_SCALES.get(str(scheme).lower().partition("-")[0]):
            scales = scales.view(place.empty((0,), U8).dtype)
        if row_scales is not None and tuple(np.shape(row_scales)) in (codes.shape[:-2], (), (1,)):
            wide: Array = NUMPY.small("row_scales", row_scales, F32)
            row_scales = np.broadcast_to(
                wide[:, None] if codes.ndim == 3 else wide, codes.shape[:-1]
            )
        given = {
            "codes": codes,
            "scales": scales,
            "zeros": zeros,
            "table": place.small("table", table, F32),
            "perm": place.small("perm", perm, I32),
            "x_scale": place.small("x_scale", x_scale, F32),
            "row_scales": place.small("row_scales", row_scales, F32),
            "smoothing": place.small("smoothing", smoothing, F32),
            "super_scales": super_scales,
        }
        plain = {name: array for name, array in given.items() if array is not None}
        for name in plain.keys() & {"scales", "zeros"} if super_scales is not None else ():
            if place_of(name, plain[name]).describe(name, plain[name])[1] == I8:
                plain[name] = plain[name].view(place.empty((0,), U8).dtype)
        fmt = _plain.plain_format(scheme, n, k, plain)
        if fmt.scheme.startswith("fp8") and place.describe("codes", codes)[1] == E4M3:
            plain["codes"] = codes.view(place.empty((0,), U8).dtype)
        return wrap(fmt, _plain.pack(place, fmt, plain, byte_codes=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, K), or (E, N, K)."""
        return self._format.shape

    def __getitem__(self, expert: int) -> "Weight":
        """One of a stack's experts. It shares the stack's memory."""
        fmt = self._format
        if not fmt.experts:
            raise TypeError("only a stack of experts has items")
        if not -fmt.experts <= operator.index(expert) < fmt.experts:
            raise IndexError(f"expert is {expert}, but the stack has {fmt.experts}")
        return wrap(fmt.expert, _plain.expert_bytes(fmt, self._packed, expert % fmt.experts))

    @property
    def scheme(self) -> str:
        """The scheme's name, in lower case."""
        return self._format.scheme

    @property
    def device(self) -> Any:
        """A torch.device, or "cpu" for a weight made from NumPy arrays."""
        return "cpu" if isinstance(self._packed, np.ndarray) else self._packed.device

    @property
    def nbytes(self) -> int:
        """The memory that the weight takes, with its scales and padding."""
        return self._format.packed_bytes

    def codes(self) -> Array:
        """uint8 [N, K], one code to a byte. Under a permutation or a rotation, in that basis."""
        return self._member("codes")

    def scales(self) -> Array:
        """[N, groups], in the stored dtype. NumPy gets bfloat16 scales as float32."""
        return self._numbers("scales")

    def zeros(self) -> Array | None:
        """[N, groups]: uint8 under `-zp`, or the offsets of GGUF's types, as `scales`."""
        return self._numbers("zeros")

    def table(self) -> Array | None:
        """float32 [2^bits], or [4^bits, 2] for pairs, in the `lut` and `nf` schemes."""
        if (values := _fixed_table(self.scheme)) is not None:
            each = np.stack([values] * self._format.experts) if self._format.experts else values
            return place_of("w", self._packed).take(each)
        return self._member("table")

    def perm(self) -> Array | None:
        """int32 [K], if the weight has a permutation."""
        return self._member("perm")

    def x_scale(self) -> Array | None:
        """float32 [1], if the weight has a stored activation scale."""
        return self._member("x_scale")

    def smoothing(self) -> Array | None:
        """float32 [K], if X's columns are multiplied by factors before they are quantized."""
        return self._member("smoothing")

    def row_scales(self) -> Array | None:
        """float32 [N] under nvfp4: the factor of each row, beside `scales`."""
        return self._member("row_scales")

    def super_scales(self) -> Array | None:
        """float16 under GGUF's K-quants: for each 128 columns, the factor of their scales, and
        then that of any offsets."""
        return self._member("super_scales")

    def _member(self, name: str) -> Any:
        return _plain.unpack(self._format, self._packed, [name], byte_codes=True).get(name)

    def _numbers(self, name: str) -> Any:
        """A member whose stored dtype is not that of its values."""
        member = self._member(name)
        if member is not None and "super_scales" in self._format.members:
            return member.view(place_of(name, member).empty((0,), I8).dtype)
        if isinstance(member, np.ndarray) and member.dtype == BF16_BITS:
            return (member.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return member

    def dequantize(self, dtype: Any = "float32") -> Array:
        """W as a dense [N, K] matrix, with any rotation, permutation and smoothing undone."""
        place = place_of("w", self._packed)
        wanted = float_output(place, "dtype", dtype_id("dtype", dtype))
        return _plain.dequantize(self._format, self._packed, wanted)

    def to(self, device: Any) -> "Weight":
        """The weight on `device`. One made from NumPy arrays stays so under the string "cpu";
        any other device makes it torch's."""
        place = destination(device, place_of("w", self._packed))
        return wrap(self._format, place.take(self._packed))

    def __repr__(self) -> str:
        return f"Weight({self.scheme!r}, shape={self.shape}, device='{self.device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        # The packed layout may change between releases, so a pickle holds the plain one.
        fmt = self._format
        return from_plain, (fmt.scheme, fmt.n, fmt.k, _plain.unpack(fmt, self._packed))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        return wrap(self._format, copy.deepcopy(self._packed, memo))


def _fixed_table(scheme: str) -> Array | None:
    """The values of an `nf` scheme, which the library holds and no weight stores."""
    family = str(scheme).lower().partition("-")[0]
    if family not in ("nf2", "nf3", "nf4"):
        return None
    codes = np.arange(1 << int(family[-1]), dtype=np.uint8)[None]
    return Weight.from_codes(codes, np.ones(1, np.float32), family).dequantize()[0]


def is_fixed_table(scheme: str, table: Any) -> bool:
    values = _fixed_table(scheme)
    if values is None or getattr(table, "is_meta", False):
        return values is not None
    return np.array_equal(np.asarray(NUMPY.small("table", table, F32)), values)


def table_to_store(scheme: str, table: Any, by_expert: bool = False) -> Any:
    """None for an `nf` scheme's own values, so that `Weight.table()` can be handed back."""
    each = table if by_expert and np.ndim(table) > 1 else [table]
    if table is None or all(is_fixed_table(scheme, one) for one in each):
        return None
    return table


def wrap(fmt: Format, packed: Array) -> Weight:
    weight = object.__new__(Weight)
    weight._format, weight._packed = fmt, packed
    return weight


# Another process gets the packed bytes, which torch shares: a plain form would be freed too soon.
ForkingPickler.register(Weight, lambda weight: (wrap, (weight._format, weight._packed)))


def from_plain(scheme: str, n: int, k: int, plain: Mapping[str, Array]) -> Weight:
    """Packs the stored form of a weight. Pickles name this function."""
    fmt = _plain.plain_format(scheme, n, k, plain)
    for name, member in fmt.members.items():
        if (shape := tuple(plain[name].shape)) != member.shape:
            raise ValueError(f"{name} has the shape {shape}; it must be {member.shape}")
    return wrap(fmt, _plain.pack(place_of("codes", plain["codes"]), fmt, plain))


def matrix_shape(name: str, array: Array) -> tuple[int, int]:
    """N and K, of a matrix or of a stack."""
    if array.ndim not in (2, 3):
        shape = tuple(array.shape)
        raise ValueError(f"{name} has the shape {shape}; it must be [N, K], or [E, N, K]")
    return array.shape[-2], array.shape[-1]


def check_weight(name: str, weight: Any) -> None:
    if not isinstance(weight, Weight):
        raise TypeError(f"{name} is a {type(weight).__name__}; it must be a nibblemm.Weight")


def as_sparse(w: Weight) -> Weight:
    """The same codes under the scheme's `-s24`, for a weight that is 2:4 already."""
    check_weight("w", w)
    fmt = w._format
    scheme = fmt.scheme.removesuffix(SPARSE) + SPARSE
    return from_plain(scheme, fmt.n, fmt.k, _plain.unpack(fmt, w._packed))


def _listed(weights: Iterable[Weight]) -> list[Weight]:
    weights = list(weights)
    if not weights:
        raise ValueError("weights is empty; there must be at least one")
    for i, weight in enumerate(weights):
        check_weight(f"weights[{i}]", weight)
    return weights


def stack(weights: Iterable[Weight]) -> Weight:
    """Makes experts [E, N, K] of weights that agree in scheme, shape, scale dtype and device.

    Each keeps its own table and what acts on X, but all must have the same members.
    """
    weights = _listed(weights)
    one, place = weights[0]._format, place_of("w", weights[0]._packed)
    for i, weight in enumerate(weights):
        operand_on(place, f"weights[{i}]", weight._packed)
        if weight._format.experts:
            raise ValueError(f"weights[{i}] is a stack already")
        if (key := weight._format.key) != one.key:
            raise ValueError(f"weights[{i}] is {key!r}, but the first is {one.key!r}")
    fmt = one.resized(one.n, one.k, len(weights))
    packed = place.empty((fmt.packed_bytes,), U8)
    for expert, weight in enumerate(weights):
        _plain.expert_bytes(fmt, packed, expert)[:] = place.take(weight._packed)
    return wrap(fmt, packed)


def concat(weights: Iterable[Weight]) -> Weight:
    """Joins weights along N, as for a fused QKV product. Nothing is quantized again.

    They must agree in scheme, K, scale dtype, table, device, and all that acts on X. Stacks are
    joined expert by expert.
    """
    weights = _listed(weights)
    first = weights[0]
    if experts := first._format.experts:
        if any(weight._format.experts != experts for weight in weights):
            raise ValueError(f"weights[0] is a stack of {experts} experts, so all must be")
        return stack(concat(Weight.__getitem__(w, e) for w in weights) for e in range(experts))
    place = place_of("w", first._packed)
    parts = [
        (weight._format.raw, operand_on(place, f"weights[{i}]", weight._packed))
        for i, weight in enumerate(weights)
    ]
    fmt = first._format.resized(sum(weight._format.n for weight in weights), first._format.k)
    packed = place.empty((fmt.packed_bytes,), U8)
    _native.concat(place.context, place.stream(), parts, place.weight(fmt, packed))
    return wrap(fmt, packed)
