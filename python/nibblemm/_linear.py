"""The public functions on products."""

import operator
from typing import Any

import numpy as np

from nibblemm import _native
from nibblemm._dtypes import BF16, E4M3, F32, FLOATS, I8, U8, dtype_id
from nibblemm._gate import gate_flags
from nibblemm._launch import multiply, quantize_rows
from nibblemm._place import NUMPY, Array
from nibblemm._places import float_output, place_of
from nibblemm._product import Product
from nibblemm._quantize_x import quantize_x_flags, x_code_dtype
from nibblemm._weight import Weight, check_weight


def product_flags(
    fast_accumulation: bool, overlap: bool, batch_invariant: bool, quantize_x: str | None = None
) -> int:
    flags = 0 if quantize_x is None else quantize_x_flags(quantize_x)
    flags |= _native.FAST_ACCUMULATION if fast_accumulation else 0
    flags |= _native.OVERLAP if overlap else 0
    return flags | (_native.BATCH_INVARIANT if batch_invariant else 0)


def activation_dtype(w: Weight, x_dtype: Any, flags: int) -> int:
    if x_dtype is None:
        return F32 if place_of("w", w._packed).name == NUMPY.name else BF16
    dtype = dtype_id("x_dtype", x_dtype, (*FLOATS, I8, E4M3, U8))
    return (x_code_dtype(w._format, flags) or U8) if dtype == U8 else dtype


def output_dtype(x_dtype: int, out_dtype: Any) -> int:
    default = x_dtype if x_dtype in FLOATS else F32
    return default if out_dtype is None else dtype_id("out_dtype", out_dtype)


def row_count(m: int) -> int:
    if not 0 < operator.index(m) < 1 << 63:
        raise ValueError(f"m is {m}; it must be a positive number of rows")
    return m


def linear(
    x: Array,
    w: Weight,
    bias: Array | None = None,
    x_scales: Array | None = None,
    out_dtype: Any = None,
    config: str | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    residual: Array | None = None,
    quantize_x: str | None = None,
    fast_accumulation: bool = False,
    overlap: bool = False,
    batch_invariant: bool = False,
) -> Array:
    """activation(x @ W.T + bias) + residual, for `x` of [..., K], on torch's current stream.

    x_scales: makes `x` codes, as `quantize_activations` gives them. [..., scales a row], or [...].
    out_dtype: by default that of `x`, or float32 for codes.
    config: a name from `configs`, in place of the library's choice.
    activation: "relu", "relu2", "silu", "gelu" or "gelu_tanh".
    gated: W is `concat([gate, up])`, and the result has N / 2 columns: activation(gate) * up.
    residual: floating point, in the shape of the result. It is added before the one rounding.
    quantize_x: "int8" or "fp8". X is quantized by rows, and W may be rounded again to that type,
        so that a weight of up to 6 bits runs on 8-bit multipliers. It changes results.
    fast_accumulation: lets fp8 on Hopper keep its sum in the tensor core, with about 13 bits.
    overlap: from Hopper on, start while the stream's previous kernel still runs.
    batch_invariant: a row has the same bits in a batch of any size, and at any place in it.
    """
    check_weight("w", w)
    operands = {"bias": bias, "x_scales": x_scales, "residual": residual}
    flags = product_flags(fast_accumulation, overlap, batch_invariant, quantize_x)
    return run_product(w, x, operands, out_dtype, config, flags | gate_flags(activation, gated))


def run_product(
    w: Weight,
    x: Array,
    operands: dict[str, Array | None],
    out_dtype: Any,
    config: str | None,
    flags: int,
) -> Array:
    y_dtype = 0 if out_dtype is None else dtype_id("out_dtype", out_dtype)
    product = Product(w._format, w._packed, x, operands, y_dtype, config, flags)
    if isinstance(x, np.ndarray) or not hasattr(x, "data_ptr"):
        float_output(NUMPY, "out_dtype", y_dtype)
        return multiply(product)
    import nibblemm._torch.dispatch as dispatch

    return dispatch.linear(product)


def quantize_activations(x: Array, w: Weight, *, pack: bool = False) -> tuple[Array, Array]:
    """Gathers, rotates and quantizes `x` as a product with `w` would, for several to share.

    Gives codes [..., K] and float32 scales [..., scales a row]. Codes are int8, or float8_e4m3fn
    (in NumPy, its bytes as uint8). With `pack`, w4a4's are uint8 [..., ceil(K / 2)], with the even
    column in the low nibble.
    """
    check_weight("w", w)
    if isinstance(x, np.ndarray) or not hasattr(x, "data_ptr"):
        return quantize_rows(w._format, w._packed, x, pack)
    import nibblemm._torch.dispatch as dispatch

    return dispatch.quantize_activations(w._format, w._packed, x, pack)


def configs(
    w: Weight,
    m: int,
    x_dtype: Any = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    quantize_x: str | None = None,
    fast_accumulation: bool = False,
    overlap: bool = False,
    batch_invariant: bool = False,
) -> list[str]:
    """The names of the configs worth trying for `m` rows of `x_dtype`, on the weight's device.

    x_dtype: by default bfloat16 on a GPU, and float32 on the CPU, as for `tune`.
    """
    check_weight("w", w)
    flags = product_flags(fast_accumulation, overlap, batch_invariant, quantize_x)
    flags |= gate_flags(activation, gated)
    problem = (w._format.raw, activation_dtype(w, x_dtype, flags), row_count(m))
    return _native.list_configs(place_of("w", w._packed).context, *problem, flags)
