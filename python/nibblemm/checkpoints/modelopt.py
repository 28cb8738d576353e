"""NVFP4 and FP8, as NVIDIA's ModelOpt exports them. Under NVFP4, X stays floating point."""

import torch

from nibblemm._weight import Weight
from nibblemm.checkpoints import _fp4, _modelopt_fp8
from nibblemm.checkpoints._parts import Config, Name, Tensors, ceil_div, setting, take

MEMBERS = ("weight", "weight_scale", "weight_scale_2", "input_scale")

_GROUP = _fp4.GROUPS["nvfp4"]


def _algorithm(config: Config) -> str:
    """Of a config that is found to be supported."""
    config = config.get("quantization") or config  # hf_quant_config.json nests the settings
    algorithm = setting(config, "quant_algo", ("nvfp4", "w4a16_nvfp4", *_modelopt_fp8.ALGORITHMS))
    if algorithm not in (_modelopt_fp8.BY_TENSOR, _modelopt_fp8.BY_ROW):
        group = _modelopt_fp8.BLOCK if algorithm == _modelopt_fp8.BY_BLOCK else _GROUP
        setting(config, "group_size", (group,), group)
    if config.get("weight_scale_encoding"):
        raise ValueError("weight_scale_encoding is set, so its scales are compressed")
    return algorithm


def check(config: Config, name: Name = "") -> None:
    _algorithm(config)


def read(tensors: Tensors, config: Config, name: Name = "") -> Weight:
    """Gives `nvfp4`, whose `weight_scale_2` multiplies; `fp8`; or `fp8a16-g128` for blocks."""
    if (algorithm := _algorithm(config)) in _modelopt_fp8.ALGORITHMS:
        return _modelopt_fp8.read(tensors, algorithm)
    return _fp4.read_matrix(tensors, "weight", "nvfp4", _fp4.take_factor(tensors, "weight_scale_2"))


def read_stack(
    tensors: Tensors, config: Config, name: Name = "", *, interleaved: bool = False
) -> Weight:
    """From `weight` [E, K / 2, N], or [E, K, N] in FP8, as it keeps the experts of Llama 4 and
    gpt-oss."""
    if (algorithm := _algorithm(config)) in _modelopt_fp8.ALGORITHMS:
        return _modelopt_fp8.read_stack(tensors, algorithm, interleaved)
    pairs = take(tensors, "weight", torch.uint8, None, None, None)
    count, half, n = pairs.shape
    scales = _fp4.take_scales(
        tensors, "weight_scale", "nvfp4", count, ceil_div(2 * half, _GROUP), n
    )
    factor = _fp4.take_factor(tensors, "weight_scale_2")
    return _fp4.experts("nvfp4", pairs.mT, scales.mT, interleaved, factor)
