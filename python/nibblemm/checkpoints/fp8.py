"""DeepSeek's FP8, with a scale for each block of 128 x 128."""

import torch

from nibblemm._weight import Weight
from nibblemm.checkpoints._parts import FLOATS, Config, Tensors, ceil_div, setting, take

MEMBERS = ("weight", "weight_scale_inv", "weight_scale")
"""The last marks a layout with other scales, to be refused by name."""


def read(tensors: Tensors, config: Config, name: str = "") -> Weight:
    """Gives `fp8-b128`. Despite its name, `weight_scale_inv` multiplies the codes."""
    setting(config, "fmt", ("e4m3",), "e4m3")
    setting(config, "activation_scheme", ("dynamic",), "dynamic")
    setting(config, "weight_block_size", ([128, 128], (128, 128)))
    codes = take(tensors, "weight", torch.float8_e4m3fn, None, None)
    blocks = (ceil_div(size, 128) for size in codes.shape)
    scales = take(tensors, "weight_scale_inv", (*FLOATS, torch.float8_e8m0fnu), *blocks)
    return Weight.from_codes(codes, scales.float(), "fp8-b128")
