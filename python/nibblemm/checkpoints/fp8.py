"""FP8 with a scale for each block of 128 x 128, as DeepSeek's, or for each tensor, as AutoFP8's."""

import torch
from torch import Tensor

from nibblemm._weight import Weight
from nibblemm.checkpoints._parts import (
    FLOATS,
    Config,
    Name,
    Tensors,
    ceil_div,
    refuse_if_set,
    setting,
    take,
)

MEMBERS = ("weight", "weight_scale_inv", "weight_scale", "input_scale", "activation_scale")


def _is_static(config: Config) -> bool:
    has_blocks = config.get("weight_block_size") is not None
    allowed = ("dynamic",) if has_blocks else ("dynamic", "static")
    return setting(config, "activation_scheme", allowed, "dynamic") == "static"


def check(config: Config, name: Name = "") -> None:
    refuse_if_set(config, "adapter", "rotation")
    setting(config, "fmt", ("e4m3",), "e4m3")
    _is_static(config)
    if config.get("weight_block_size") is not None or "weight_scale_method" in config:
        setting(config, "weight_block_size", ([128, 128], (128, 128)))


def _read_by_tensor(tensors: Tensors, config: Config, codes: Tensor) -> Weight:
    def scale(name: str, in_transformers: str) -> Tensor:
        return take(tensors, in_transformers if in_transformers in tensors else name, FLOATS, 1)

    scales = scale("weight_scale", "weight_scale_inv").float().expand(len(codes))
    x_scale = scale("input_scale", "activation_scale") if _is_static(config) else None
    return Weight.from_codes(codes, scales, "fp8", x_scale=x_scale)


def read(tensors: Tensors, config: Config, name: Name = "") -> Weight:
    """Gives `fp8-b128`, or `fp8`. DeepSeek's `weight_scale_inv` multiplies the codes; GPTQModel's
    divides."""
    check(config)
    codes = take(tensors, "weight", torch.float8_e4m3fn, None, None)
    if config.get("weight_block_size") is None:
        return _read_by_tensor(tensors, config, codes)
    blocks = (ceil_div(size, 128) for size in codes.shape)
    scales = take(tensors, "weight_scale_inv", (*FLOATS, torch.float8_e8m0fnu), *blocks).float()
    unstated = "inverse" if "weight_scale_method" in config else "multiplier"  # GPTQModel's key
    if setting(config, "weight_scale_semantics", ("multiplier", "inverse"), unstated) == "inverse":
        scales = scales.reciprocal()
    return Weight.from_codes(codes, scales, "fp8-b128")
