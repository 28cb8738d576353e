"""AWQ's GEMM layout, as AutoAWQ writes it."""

from typing import Any

import torch
from torch import Tensor

from nibblemm._weight import Weight
from nibblemm.checkpoints import _parts
from nibblemm.checkpoints._parts import FLOATS, Config, Name, Tensors, ceil_div, setting, take

MEMBERS = ("qweight", "qzeros", "scales")


def _rows(words: Tensor) -> Tensor:
    """[N, ...] from words along N, each with four even rows and then the four odd ones."""
    nibbles = _parts.bit_stream(words, 4, 8 * words.shape[1])
    return nibbles.unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)


def _group_size(config: Config) -> Any:
    """Of a config that is found to be supported."""
    config = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size"), **config}
    _parts.refuse_if_set(config, "adapter", "rotation")  # GPTQModel writes this layout too
    setting(config, "bits", (4,))
    for key in ("version", "format", "checkpoint_format"):
        setting(config, key, ("gemm",), "gemm")
    return config["group_size"]


def check(config: Config, name: Name = "") -> None:
    _parts.check_group(_group_size(config))


def read(tensors: Tensors, config: Config, name: Name = "") -> Weight:
    """Gives `w4a16`, with groups and zeros."""
    size = _group_size(config)
    qweight = take(tensors, "qweight", torch.int32, None, None)
    k, words = qweight.shape
    group = _parts.group_size(size, k)
    scales = take(tensors, "scales", FLOATS, ceil_div(k, group), 8 * words)
    qzeros = take(tensors, "qzeros", torch.int32, len(scales), words)
    return _parts.grouped("w4a16", _rows(qweight), scales.T, group, _rows(qzeros))
