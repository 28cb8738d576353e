"""W4AFP8: experts with 4-bit weights that were made for an FP8 X, and block FP8 elsewhere."""

import torch

from nibblemm._weight import Weight
from nibblemm.checkpoints import _parts, fp8
from nibblemm.checkpoints._parts import FLOATS, Config, Name, Tensors, ceil_div, take

MEMBERS = ("weight", "weight_scale_inv", "input_scale")


def _of_fp8(config: Config) -> Config:
    return {"weight_block_size": config.get("weight_block_size") or [128, 128]}


def check(config: Config, name: Name = "") -> None:
    fp8.check(_of_fp8(config))
    _parts.check_group(config.get("group_size", 128))


def wants_fp8_x(config: Config) -> bool:
    return True


def read(tensors: Tensors, config: Config, name: Name = "") -> Weight:
    """Gives `w4a16-gN` or `fp8-b128`. X is scaled by token, so `input_scale` is not used."""
    check(config)
    if take(tensors, "weight", (torch.int8, torch.float8_e4m3fn), None, None).dtype != torch.int8:
        return fp8.read(tensors, _of_fp8(config))
    codes = _parts.fields(tensors["weight"].view(torch.uint8) ^ 0x88, 4, 2)
    (n, k), group = codes.shape, config.get("group_size", 128)
    scales = take(tensors, "weight_scale_inv", FLOATS, n, ceil_div(k, group))
    return _parts.grouped("w4a16", codes, scales, group)
