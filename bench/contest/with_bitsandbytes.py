"""bitsandbytes: NF4 with plain float32 scales, and LLM.int8's product without outliers."""

import functools
from collections.abc import Callable
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor

from contest.problem import GROUP, Layer, Matrix, Product, nf4_table, nibble_pairs

INT8_RANGE = 127  # its statistics are a row's largest magnitude, not its scale


def product(layer: Layer) -> Product:
    return nf4(layer) if layer.w.kind == "nf4" else int8(layer)


def nf4(layer: Layer) -> Product:
    layer.need_multiples(k=GROUP)
    packed = nibble_pairs(low=layer.w.codes[:, 1::2], high=layer.w.codes[:, ::2]).view(-1, 1)
    state_of = functools.partial(
        bnb.functional.QuantState,
        shape=layer.w.codes.shape,
        code=nf4_table(layer.device),
        blocksize=GROUP,
        quant_type="nf4",
        dtype=torch.bfloat16,
    )

    def bind(x: Matrix) -> Callable[[Any], Tensor]:
        return lambda w: bnb.matmul_4bit(x.codes, w[0], state_of(absmax=w[1]))

    return Product((packed, layer.w.scales.flatten()), packed.nbytes, bind)


def int8(layer: Layer) -> Product:
    layer.need_multiples(k=4)
    multiply = torch.ops.bitsandbytes.int8_scaled_mm.default

    def bind(x: Matrix) -> Callable[[Any], Tensor]:
        x_ranges = x.scales.flatten() * INT8_RANGE
        # Its kernel writes fp16; bf16 would cost it another pass.
        return lambda w: multiply(x.codes, w[0], x_ranges, w[1], dtype=torch.float16)

    weight = layer.w.codes, layer.w.scales.flatten() * INT8_RANGE
    return Product(weight, layer.w.codes.nbytes, bind)
