"""ModelOpt's FP8: e4m3 codes with a scale for the tensor, for each row, or for each block."""

import torch
from torch import Tensor

from nibblemm._weight import Weight
from nibblemm.checkpoints import _parts
from nibblemm.checkpoints._parts import FLOATS, Tensors, ceil_div, take

BY_TENSOR, BY_ROW, BY_BLOCK = "fp8", "fp8_per_channel_per_token", "fp8_pb_wo"
ALGORITHMS = (BY_TENSOR, BY_ROW, BY_BLOCK)
BLOCK = 128


def _x_scale(tensors: Tensors, algorithm: str) -> Tensor | None:
    return take(tensors, "input_scale", FLOATS, 1) if algorithm == BY_TENSOR else None


def read(tensors: Tensors, algorithm: str) -> Weight:
    codes = take(tensors, "weight", torch.float8_e4m3fn, None, None)
    n, k = codes.shape
    if algorithm == BY_BLOCK:  # whose activations stay floating point
        rows, cols = ceil_div(n, BLOCK), ceil_div(k, BLOCK)
        shape = (1,) if rows == cols == 1 else (rows, 1, cols, 1)
        blocks = take(tensors, "weight_scale", FLOATS, *shape).reshape(rows, cols)
        scales = blocks.repeat_interleave(BLOCK, 0)[:n]
        return _parts.grouped("fp8a16", codes, scales, BLOCK)
    scales = take(tensors, "weight_scale", FLOATS, n if algorithm == BY_ROW else 1).expand(n)
    return Weight.from_codes(codes, scales, "fp8", x_scale=_x_scale(tensors, algorithm))


def read_stack(tensors: Tensors, algorithm: str, interleaved: bool) -> Weight:
    """From `weight` [E, K, N]. Under BY_ROW, ModelOpt gives each such expert a single scale."""
    if algorithm == BY_BLOCK:
        raise ValueError("FP8_PB_WO is not supported for experts that are saved together")
    codes = take(tensors, "weight", torch.float8_e4m3fn, None, None, None).view(torch.uint8).mT
    count, n, _ = codes.shape
    scales = take(tensors, "weight_scale", FLOATS, count if algorithm == BY_ROW else 1)
    x_scale = _x_scale(tensors, algorithm)
    return _parts.experts(
        lambda c, s: Weight.from_codes(c, s, "fp8", x_scale=x_scale),
        codes,
        scales[:, None].expand(count, n),
        interleaved,
    )
