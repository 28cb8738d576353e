"""Between the packed form, which products read, and the plain one, which callers and files hold."""

from collections.abc import Iterable, Iterator, Mapping

from nibblemm import _native
from nibblemm._dtypes import F32, FLOATS, NAMES, U8
from nibblemm._format import MEMBERS, Format, make_format
from nibblemm._place import Array, Place
from nibblemm._places import optional_on, place_of


def count_experts(name: str, array: Array) -> int:
    if not len(array):
        raise ValueError(f"{name} has the shape {tuple(array.shape)}; a stack needs an expert")
    return len(array)


def expert_bytes(fmt: Format, packed: Array, expert: int) -> Array:
    size = fmt.packed_bytes // fmt.experts
    return packed[expert * size : (expert + 1) * size]


def _matrices(
    fmt: Format, packed: Array, arrays: Mapping[str, Array]
) -> Iterator[tuple[Format, Array, Mapping[str, Array]]]:
    """The arguments themselves, or each expert's share of them."""
    if not fmt.experts:
        yield fmt, packed, arrays
        return
    for name, array in arrays.items():
        if array.ndim < 2 or len(array) != fmt.experts:
            shape = tuple(array.shape)
            raise ValueError(f"{name} has the shape {shape}; it must start with {fmt.experts}")
    one = fmt.expert
    for e in range(fmt.experts):
        yield one, expert_bytes(fmt, packed, e), {name: a[e] for name, a in arrays.items()}


def plain_format(scheme: str, n: int, k: int, plain: Mapping[str, Array]) -> Format:
    """The format that these members give a weight. They must be those that it uses."""
    if "scales" not in plain:
        raise ValueError(f"{scheme} needs scales, which is missing")
    scales = plain["scales"]
    scale_dtype = place_of("scales", scales).describe("scales", scales)[1]
    are_bytes = make_format(scheme, n, k).members["scales"].dtype == U8
    if scale_dtype not in ((U8,) if are_bytes else FLOATS):
        wanted = "uint8" if are_bytes else "floating point"
        raise TypeError(f"scales is {NAMES[scale_dtype]}; it must be {wanted}")
    codes = plain.get("codes")
    experts = count_experts("codes", codes) if codes is not None and codes.ndim == 3 else 0
    fmt = make_format(scheme, n, k, F32, scale_dtype, plain, experts)
    if missing := fmt.members.keys() - plain.keys():
        raise ValueError(f"{fmt.scheme} needs {min(missing)}, which is missing")
    if unused := plain.keys() - fmt.members.keys():
        raise ValueError(f"{min(unused)} is given, but {fmt.scheme} has no such member")
    return fmt


def pack(
    place: Place,
    fmt: Format,
    plain: Mapping[str, Array],
    byte_codes: bool = False,
    unchecked: bool = False,
) -> Array:
    """`unchecked` trusts the values, and so does not wait for the stream."""
    packed = place.empty((fmt.packed_bytes,), U8)
    for one, own, arrays in _matrices(fmt, packed, plain) if place.name != "meta" else ():
        members = [optional_on(place, name, arrays.get(name)) for name in MEMBERS]
        weight = place.weight(one, own)
        _native.pack(place.context, place.stream(), (*members, byte_codes, unchecked), weight)
    return packed


def unpack(
    fmt: Format, packed: Array, names: Iterable[str] = MEMBERS, byte_codes: bool = False
) -> dict[str, Array]:
    """Those of the members `names` that the format uses."""
    place = place_of("w", packed)
    plain = {}
    for name in filter(fmt.members.__contains__, names):
        dtype, shape = fmt.members[name]
        plain[name] = place.empty(fmt.shape if byte_codes and name == "codes" else shape, dtype)
    for one, own, arrays in _matrices(fmt, packed, plain) if plain and place.name != "meta" else ():
        members = [optional_on(place, name, arrays.get(name)) for name in MEMBERS]
        weight = place.weight(one, own)
        _native.unpack(place.context, place.stream(), weight, (*members, byte_codes))
    return plain


def dequantize(fmt: Format, packed: Array, dtype: int) -> Array:
    place = place_of("w", packed)
    dense = place.empty(fmt.shape, dtype)
    for one, own, arrays in _matrices(fmt, packed, {"dense": dense}):
        matrix = place.describe("dense", arrays["dense"])
        _native.dequantize(place.context, place.stream(), place.weight(one, own), matrix)
    return dense
