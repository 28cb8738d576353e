"""A product of real tensors."""

import torch
from torch import Tensor

from nibblemm import _native
from nibblemm._dtypes import FLOATS, U8
from nibblemm._gate import output_cols
from nibblemm._launch import launch_with_workspace, multiply
from nibblemm._place import Operand
from nibblemm._places import tensor_places
from nibblemm._product import RULES, Product
from nibblemm._quantize_x import flags_at
from nibblemm._torch.places import TORCH_DTYPES

_FLOAT_IDS = {TORCH_DTYPES[dtype]: dtype for dtype in FLOATS}
_STRIDED, _UINT8 = torch.strided, torch.uint8


def multiply_tensors(product: Product) -> Tensor:
    """`multiply`, in half the host time for a layer's usual call. It refuses nothing itself."""
    fmt, packed, x, operands, out_dtype, config, flags = product
    device, n = x.device, output_cols(fmt, flags) if flags else fmt.n
    *leading, k = x.shape or (0,)
    if not (
        (place := tensor_places.get(device))
        and (dtype := _FLOAT_IDS.get(x.dtype))
        and k == fmt.k
        and not out_dtype
        and x.layout is _STRIDED
        and x.is_contiguous()
        and (address := x.data_ptr()) % 4 == 0
        and packed.dtype is _UINT8
        and packed.device == device
        and packed.is_contiguous()
    ):
        return multiply(product)
    m = x.numel() // k
    if flags:
        flags = flags_at(fmt, flags, m)
    listed: list[tuple[int, Operand | None]] = []
    for name, other in operands.items() if operands else ():
        if other is None:
            continue
        role, _, follows_x = RULES[name]
        if not (
            isinstance(other, Tensor)
            and (own_dtype := _FLOAT_IDS.get(other.dtype))
            and other.layout is _STRIDED
            and other.is_contiguous()
            and other.device == device
            and (start := other.data_ptr())
            and start % 4 == 0
            and name != "x_scales"
            and other.shape == ((*leading, n) if follows_x else (fmt.n,))
        ):
            return multiply(product)
        listed.append(
            (role, (start, own_dtype, m if follows_x else 1, other.shape[-1], 0, 0, other))
        )
    y = x.new_empty(*leading, n)
    weight = fmt.raw, (packed.data_ptr(), U8, 1, packed.numel(), 0, 0, packed)
    rows, output = (address, dtype, m, k, 0, 0, x), (y.data_ptr(), dtype, m, n, 0, 0, y)
    call = (place.context, place.stream(), weight, rows, output, listed, config, flags)
    if missing := _native.linear(call, None):
        launch_with_workspace(place, call, missing)
    return y
