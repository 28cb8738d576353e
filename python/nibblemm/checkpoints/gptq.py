"""GPTQ's layout, versions 1 and 2, as GPTQModel and AutoGPTQ write it."""

import re
import warnings

import torch
from torch import Tensor

from nibblemm._weight import Weight
from nibblemm.checkpoints import _parts
from nibblemm.checkpoints._parts import FLOATS, Config, Tensors, ceil_div, setting, take

MEMBERS = ("qweight", "qzeros", "scales", "g_idx")

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def _layer_config(config: Config, name: str) -> Config:
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("+:").removeprefix("-:"), name):
            if pattern.startswith("-:"):
                raise ValueError(f"it is quantized, but the config's {pattern!r} says it is not")
            return {**config, **overrides}
    return config


def _is_by_gptqmodel(config: Config) -> bool:
    """From 0.9 on, its zeros of 0 can be recovered."""
    found = re.search(r"gptqmodel:(\d+)\.(\d+)", str((config.get("meta") or {}).get("quantizer")))
    return found is not None and (int(found[1]), int(found[2])) >= (0, 9)


def _version_1_zeros(qzeros: Tensor, bits: int, n: int, config: Config) -> Tensor:
    """They are stored less 1. GPTQModel subtracts from the whole word, so a 0 borrows."""
    is_trusted, top = _is_by_gptqmodel(config), (1 << bits) - 1
    if is_trusted and bits != 3:
        return _parts.bit_stream(qzeros + _ONE_IN_EACH_FIELD[bits], bits, n)
    stored = _parts.bit_stream(qzeros, bits, n)
    if not is_trusted and (stored == top).any():
        warnings.warn(
            "a GPTQ version 1 checkpoint has zero points of 0, which AutoGPTQ stored at the cost "
            "of their neighbours: all are read as 0, and some weights may be wrong",
            stacklevel=3,
        )
    return (stored + 1) & top


def read(tensors: Tensors, config: Config, name: str = "") -> Weight:
    """Gives `w2a16` to `w8a16`, with a permutation under act-order."""
    config = _layer_config(config, name)
    _parts.refuse_if_set(config, "is_marlin_format", "adapter", "rotation", "activation")
    format_key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    layout = setting(config, format_key, ("gptq", "gptq_v2"), "gptq")
    setting(config, "pack_dtype", ("int32", "torch.int32"), "int32")
    bits = setting(config, "bits", (2, 3, 4, 8))

    qweight = take(tensors, "qweight", torch.int32, None, None)
    k, n = len(qweight) * 32 // bits, qweight.shape[1]
    g_idx = None
    if "g_idx" in tensors or config.get("desc_act"):
        g_idx = take(tensors, "g_idx", (torch.int32, torch.int64), None)
        k = len(g_idx)
        take(tensors, "qweight", torch.int32, ceil_div(k * bits, 32), n)
    group = _parts.group_size(config.get("group_size"), k)
    scales = take(tensors, "scales", FLOATS, ceil_div(k, group), n)
    qzeros = take(tensors, "qzeros", torch.int32, len(scales), ceil_div(n * bits, 32))
    if layout == "gptq":
        zeros = _version_1_zeros(qzeros, bits, n, config)
    else:
        zeros = _parts.bit_stream(qzeros, bits, n)
    codes = _parts.bit_stream(qweight.T, bits, k)
    return _parts.grouped(f"w{bits}a16", codes, scales.T, group, zeros.T, g_idx)
