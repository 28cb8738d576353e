"""Products on real memory: the work behind both the public functions and torch's ops."""

from nibblemm import _native
from nibblemm._dtypes import E4M3, F32, FLOATS, I4, U8
from nibblemm._format import Format
from nibblemm._gate import output_cols
from nibblemm._place import Array, Operand, Place
from nibblemm._places import operand_on, optional_on, place_of
from nibblemm._product import RULES, Product, activation_layout, check_columns, check_rows
from nibblemm._quantize_x import flags_at, x_code_dtype


def _as_codes(fmt: Format, operand: Operand, flags: int = 0) -> Operand:
    """Bytes stand for the types that arrays lack: int4, and in NumPy, e4m3."""
    address, dtype, rows, cols, row_stride, col_stride, array = operand
    if dtype == U8 and x_code_dtype(fmt, flags) == E4M3:
        return (address, E4M3, rows, cols, row_stride, col_stride, array)
    if dtype == U8 and fmt.x_code_dtype == I4:
        if col_stride > 1:  # int4 needs adjacent columns
            place = place_of("x", array)
            dense = place.empty((rows, cols), U8)
            dense[...] = array
            return _as_codes(fmt, place.describe("x", dense))
        return (address, I4, rows, fmt.k, 2 * (row_stride or cols), 0, array)
    return operand


def _listed(place: Place, product: Product, name: str, array: Array) -> tuple[int, Operand | None]:
    rule = RULES[name]
    if not rule.follows_x:
        return rule.role, optional_on(place, name, array)
    place_of(name, array)
    return rule.role, operand_on(place, name, check_rows(product, name, array))


def multiply(product: Product) -> Array:
    fmt, x = product.fmt, product.x
    place = place_of("x", x)
    weight_place = place_of("w", product.packed)
    if place is not weight_place:
        operand_on(weight_place, "x", x)
    x_operand = place.describe("x", x)
    x_dtype = x_operand[1]
    check_columns(fmt, x, x_dtype == U8)
    if x_dtype not in FLOATS:
        x_operand, x_dtype = _as_codes(fmt, x_operand, product.flags), F32
    y_dtype, n = product.out_dtype or x_dtype, output_cols(fmt, product.flags)
    y = place.empty((*x.shape[:-1], n), y_dtype)
    y_operand = (place.address(y), y_dtype, x_operand[2], n, 0, 0, y)
    others = product.operands.items()
    listed = [_listed(place, product, name, array) for name, array in others if array is not None]
    weight = weight_place.weight(fmt, product.packed)
    how = product.config, flags_at(fmt, product.flags, x_operand[2])
    call = (place.context, place.stream(), weight, x_operand, y_operand, listed, *how)
    if missing := _native.linear(call, None):
        launch_with_workspace(place, call, missing)
    return y


def launch_with_workspace(place: Place, call: "_native._Call", size: int) -> None:
    """For a call that did not run, and asked for that many bytes."""
    memory = place.empty((size,), U8)
    _native.linear(call, (place.address(memory), U8, 1, size, 0, 0, memory))


def quantize_rows(fmt: Format, packed: Array, x: Array, pack: bool) -> tuple[Array, Array]:
    code_dtype, code_cols = activation_layout(fmt, pack)
    place = place_of("x", x)
    weight_place = place_of("w", packed)
    x_operand = operand_on(weight_place, "x", x)
    check_columns(fmt, x, holds_bytes=False)
    codes = place.empty((*x.shape[:-1], code_cols), code_dtype)
    scales = place.empty((*x.shape[:-1], fmt.x_scale_cols), F32)
    _native.quantize_activations(
        place.context,
        place.stream(),
        weight_place.weight(fmt, packed),
        x_operand,
        _as_codes(fmt, place.describe("codes", codes)),
        place.describe("x_scales", scales),
    )
    return codes, scales
