"""Products on real memory: the work behind both the public functions and torch's ops."""

from typing import Any

from nibblemm import _native
from nibblemm._dtypes import E4M3, F32, FLOATS, I4, I8, U8
from nibblemm._format import Format
from nibblemm._places import Array, Operand, Place, place_of


def check_columns(fmt: Format, x: Array, holds_bytes: bool) -> None:
    """`holds_bytes`: X is uint8, which under w4a4 means two codes to a byte."""
    pairs = holds_bytes and fmt.x_code_dtype == I4
    wanted = (fmt.k + 1) // 2 if pairs else fmt.k
    if not x.ndim or x.shape[-1] != wanted:
        rule = f"{wanted} bytes, for K = {fmt.k} int4 codes" if pairs else f"K = {fmt.k}"
        raise ValueError(f"x has the shape {tuple(x.shape)}; its last axis must be {rule}")


def activation_layout(fmt: Format, pack: bool) -> tuple[int, int]:
    """The dtype and the length of a row of quantized activations."""
    if not fmt.x_code_dtype:
        raise ValueError(f"w is {fmt.scheme}, which does not quantize activations")
    if pack and fmt.x_code_dtype != I4:
        raise ValueError(f"pack is for int4 activations, but w is {fmt.scheme}")
    if pack:
        return U8, (fmt.k + 1) // 2
    return E4M3 if fmt.x_code_dtype == E4M3 else I8, fmt.k


def _as_codes(fmt: Format, operand: Operand) -> Operand:
    """Bytes stand for the types that arrays lack: int4, and in NumPy, e4m3."""
    address, dtype, rows, cols, row_stride, col_stride, array = operand
    if dtype == U8 and fmt.x_code_dtype == E4M3:
        return (address, E4M3, rows, cols, row_stride, col_stride, array)
    if dtype == U8 and fmt.x_code_dtype == I4:
        if col_stride > 1:  # int4 needs adjacent columns
            place = place_of("x", array)
            dense = place.empty((rows, cols), U8)
            dense[...] = array
            return _as_codes(fmt, place.describe("x", dense))
        return (address, I4, rows, fmt.k, 2 * (row_stride or cols), 0, array)
    return operand


def _row_scales(fmt: Format, x: Array, x_scales: Array) -> Array:
    place_of("x_scales", x_scales)
    rows = tuple(x.shape[:-1])
    wanted = (*rows, fmt.x_scale_cols)
    if fmt.x_scale_cols == 1 and tuple(x_scales.shape) == rows:
        return x_scales[..., None]
    if fmt.x_scale_cols and tuple(x_scales.shape) != wanted:
        raise ValueError(f"x_scales has the shape {tuple(x_scales.shape)}; it must be {wanted}")
    return x_scales


def multiply(
    fmt: Format,
    packed: Array,
    x: Array,
    bias: Array | None,
    x_scales: Array | None,
    out_dtype: int,
    config: str | None,
    flags: int,
    row_scales: Array | None = None,
) -> Array:
    """`out_dtype` is 0 for the default. `row_scales` stand in for the weight's own."""
    place = place_of("x", x)
    weight_place = place_of("w", packed)
    if place is not weight_place:
        weight_place.operand("x", x)
    x_operand = place.describe("x", x)
    x_dtype = x_operand[1]
    check_columns(fmt, x, x_dtype == U8)
    if x_dtype not in FLOATS:
        x_operand, x_dtype = _as_codes(fmt, x_operand), F32
    y_dtype = out_dtype or x_dtype
    y = place.empty((*x.shape[:-1], fmt.n), y_dtype)
    launch(
        place,
        weight_place.weight(fmt, packed),
        x_operand,
        None if x_scales is None else place.operand("x_scales", _row_scales(fmt, x, x_scales)),
        place.optional("bias", bias),
        (place.address(y), y_dtype, x_operand[2], fmt.n, 0, 0, y),
        config,
        flags,
        place.optional("row_scales", row_scales),
    )
    return y


def launch(place: Place, *operands: Any) -> None:
    """Runs `_native.linear` on the current stream, with a workspace if it asks for one."""
    context, stream = place.context, place.stream()
    if missing := _native.linear(context, stream, None, *operands):
        memory = place.empty((missing,), U8)
        workspace = (place.address(memory), U8, 1, missing, 0, 0, memory)
        _native.linear(context, stream, workspace, *operands)


def quantize_rows(fmt: Format, packed: Array, x: Array, pack: bool) -> tuple[Array, Array]:
    code_dtype, code_cols = activation_layout(fmt, pack)
    place = place_of("x", x)
    weight_place = place_of("w", packed)
    x_operand = weight_place.operand("x", x)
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
