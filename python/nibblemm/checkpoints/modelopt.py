"""NVFP4, as NVIDIA's ModelOpt exports it. X and the KV cache stay floating point."""

import torch

from nibblemm._weight import Weight
from nibblemm.checkpoints import _fp4
from nibblemm.checkpoints._parts import Config, Name, Tensors, ceil_div, setting, take

MEMBERS = ("weight", "weight_scale", "weight_scale_2", "input_scale")
OF_THE_CACHE = ("k_scale", "v_scale", "k_bias", "v_bias")
"""Tensors for rounding the KV cache. They lie in layers, even in dense ones."""

_GROUP = _fp4.GROUPS["nvfp4"]


def check(config: Config, name: Name = "") -> None:
    config = config.get("quantization") or config  # hf_quant_config.json nests the settings
    setting(config, "quant_algo", ("nvfp4", "w4a16_nvfp4"))
    setting(config, "group_size", (_GROUP,), _GROUP)
    if config.get("weight_scale_encoding"):
        raise ValueError("weight_scale_encoding is set, so its scales are compressed")


def read(tensors: Tensors, config: Config, name: Name = "") -> Weight:
    """Gives `nvfp4`. `weight_scale_2` multiplies."""
    check(config)
    return _fp4.read_matrix(tensors, "weight", "nvfp4", _fp4.take_factor(tensors, "weight_scale_2"))


def read_stack(
    tensors: Tensors, config: Config, name: Name = "", *, interleaved: bool = False
) -> Weight:
    """From `weight` [E, K / 2, N], as it keeps the experts of Llama 4 and gpt-oss."""
    check(config)
    pairs = take(tensors, "weight", torch.uint8, None, None, None)
    count, half, n = pairs.shape
    scales = _fp4.take_scales(
        tensors, "weight_scale", "nvfp4", count, ceil_div(2 * half, _GROUP), n
    )
    factor = _fp4.take_factor(tensors, "weight_scale_2")
    return _fp4.experts("nvfp4", pairs.mT, scales.mT, interleaved, factor)
