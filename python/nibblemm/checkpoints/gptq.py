"""GPTQ's layout, versions 1 and 2, as GPTQModel and AutoGPTQ write it."""

import re

import torch
from torch import Tensor

from nibblemm._weight import Weight
from nibblemm.checkpoints import _parts
from nibblemm.checkpoints._parts import (
    FLOATS,
    Config,
    Name,
    Tensors,
    ceil_div,
    names_in,
    setting,
    take,
)

MEMBERS = ("qweight", "qzeros", "scales", "g_idx")

# What GPTQModel takes from successive words. At 3 bits that is not 1 from each field.
_WORD_OFFSETS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}
_FIRST_TO_KEEP_ZEROS, _FIRST_WITH_THREE_BITS_BY_FIELD = (0, 9), (6, 1)


def _layer_config(config: Config, name: Name) -> Config:
    for pattern, overrides in (config.get("dynamic") or {}).items():
        met = [re.match(pattern.removeprefix("+:").removeprefix("-:"), n) for n in names_in(name)]
        if pattern.startswith("-:"):
            if all(met):
                raise ValueError(f"it is quantized, but the config's {pattern!r} says it is not")
        elif any(met):
            return {**config, **overrides}
    return config


def _gptqmodel_version(config: Config) -> tuple[int, int]:
    """(0, 0) for another maker."""
    found = re.search(r"gptqmodel:(\d+)\.(\d+)", str((config.get("meta") or {}).get("quantizer")))
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _spills(stored: Tensor, bits: int) -> bool:
    """Whether a zero of 0, stored as -1, has a later field in its word to spill into."""
    has_neighbour = torch.arange(stored.shape[1] - 1, device=stored.device) * bits % 32 + bits < 32
    return bool(((stored[:, :-1] == (1 << bits) - 1) & has_neighbour).any())


def _version_1_zeros(qzeros: Tensor, bits: int, n: int, config: Config) -> Tensor:
    """They are stored less 1. GPTQModel subtracts from the whole word, so a 0 borrows."""
    version = _gptqmodel_version(config)
    if version >= _FIRST_TO_KEEP_ZEROS and (bits != 3 or version < _FIRST_WITH_THREE_BITS_BY_FIELD):
        offsets = torch.tensor(_WORD_OFFSETS[bits], device=qzeros.device).repeat(qzeros.shape[1])
        return _parts.bit_stream((qzeros + offsets[: qzeros.shape[1]]).int(), bits, n)
    stored = _parts.bit_stream(qzeros, bits, n)
    if version < _FIRST_TO_KEEP_ZEROS and _spills(stored, bits):
        raise ValueError(
            "it has zero points of 0, which AutoGPTQ wrote over their neighbours: quantize the "
            "model again. If GPTQModel wrote it, the config needs its meta.quantizer"
        )
    return (stored + 1) & ((1 << bits) - 1)


def _layout(config: Config) -> tuple[str, str, int]:
    """The key that names the layout, its value, and the bits."""
    _parts.refuse_if_set(config, "is_marlin_format", "adapter", "rotation", "activation")
    format_key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    layout = setting(config, format_key, ("gptq", "gptq_v2"), "gptq")
    setting(config, "pack_dtype", ("int32", "torch.int32"), "int32")
    return format_key, layout, setting(config, "bits", (2, 3, 4, 8))


def check(config: Config, name: Name = "") -> None:
    config = _layer_config(config, name)
    _layout(config)
    _parts.check_group(config.get("group_size"))


def read(tensors: Tensors, config: Config, name: Name = "") -> Weight:
    """Gives `w2a16` to `w8a16`, with a permutation under act-order."""
    return decode(tensors, _layer_config(config, name))


def decode(tensors: Tensors, config: Config, format_key: str | None = None) -> Weight:
    """By one layer's config. `format_key` is another tool's word for the version, for messages."""
    own_key, layout, bits = _layout(config)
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
    off_by_one = (1 << bits - 1) + (1 if layout == "gptq" else -1)
    if config.get("sym") and (zeros == off_by_one).all():
        other = "gptq_v2" if layout == "gptq" else "gptq"
        raise ValueError(
            f"its zero points are those of {other!r}: correct the config's {format_key or own_key}"
        )
    codes = _parts.bit_stream(qweight.T, bits, k)
    return _parts.grouped(f"w{bits}a16", codes, scales.T, group, zeros.T, g_idx)
