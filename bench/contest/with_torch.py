"""torch's built-in products."""

from collections.abc import Callable

import torch
from torch import Tensor

from contest import cusparselt
from contest.problem import GROUP, Layer, Matrix, Product, Unsupported, nibble_pairs

INT_MM_ROWS = 32  # _int_mm refuses 16 rows or fewer
INNER_K_TILES = 8
SCALE_STEP = 4  # cuBLAS needs each line of block scales to fill a multiple of 16 bytes


def product(layer: Layer) -> Product:
    if layer.scheme.sparse:
        return cusparselt.product(layer)
    if layer.scheme.blocked:
        return block_scaled_mm(layer)
    return {"bf16": dense, "e4m3": scaled_mm, "int8": int_mm, "int4": int4pack_mm}[layer.w.kind](
        layer
    )


def dense(layer: Layer) -> Product:
    weight = layer.w.codes
    return Product(
        weight, weight.nbytes, lambda x: lambda w: torch.nn.functional.linear(x.codes, w)
    )


def scaled_mm(layer: Layer) -> Product:
    layer.need_multiples(n=16, k=16)
    layer.need_gpu()
    if torch.cuda.get_device_capability() < (8, 9):
        raise Unsupported("needs fp8 tensor cores")
    fast = layer.scheme.fast_accumulation

    def bind(x: Matrix) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        return lambda w: torch._scaled_mm(
            x.codes, w[0], x.scales, w[1], out_dtype=torch.bfloat16, use_fast_accum=fast
        )

    return Product((layer.w.codes.T, layer.w.scales.view(1, -1)), layer.w.codes.nbytes, bind)


def block_scaled_mm(layer: Layer) -> Product:
    """Padding the rows and transposing their scales are not timed."""
    layer.need_gpu()
    layer.need_multiples(n=GROUP, k=GROUP * SCALE_STEP)

    def bind(x: Matrix) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        x = x.padded(-len(x.codes) % SCALE_STEP)
        x_scales = x.scales.T.contiguous().T
        return lambda w: torch._scaled_mm(x.codes, w[0], x_scales, w[1], out_dtype=torch.bfloat16)

    weight = layer.w.codes.T, layer.w.scales.T
    return Product(weight, layer.w.codes.nbytes, bind, lambda y, x: y[: len(x.codes)])


def int_mm(layer: Layer) -> Product:
    """Only the int32 product is timed: padding the rows and scaling the result are left out."""
    layer.need_multiples(n=8, k=8)

    def bind(x: Matrix) -> Callable[[Tensor], Tensor]:
        codes = x.padded(max(INT_MM_ROWS - len(x.codes), 0)).codes
        return lambda w: torch._int_mm(codes, w)

    return Product(layer.w.codes.T, layer.w.codes.nbytes, bind, layer.scale_sums)


def int4pack_mm(layer: Layer) -> Product:
    layer.need_multiples(n=16, k=GROUP)
    codes, scales = layer.w.unsigned(), layer.w.scales.T.bfloat16()
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], 2).contiguous()
    if layer.device.type == "cuda":
        pairs = nibble_pairs(low=codes[:, 1::2], high=codes[:, ::2])
        packed = torch._convert_weight_to_int4pack(pairs, INNER_K_TILES)
        multiply = torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), INNER_K_TILES)
        multiply = torch._weight_int4pack_mm_for_cpu
    return Product(
        (packed, scales_and_zeros),
        packed.nbytes,
        lambda x: lambda w: multiply(x.codes, w[0], GROUP, w[1]),
    )
