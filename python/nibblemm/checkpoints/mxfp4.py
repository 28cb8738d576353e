"""gpt-oss's MXFP4, in blocks of 32 codes."""

import torch
from torch import Tensor

from nibblemm._weight import Weight
from nibblemm.checkpoints import _fp4
from nibblemm.checkpoints._parts import Config, Name, Tensors, take

MEMBERS = ("blocks", "scales")


def _pairs_and_scales(tensors: Tensors, *leading: None) -> tuple[Tensor, Tensor]:
    blocks = take(tensors, "blocks", torch.uint8, *leading, None, None, _fp4.GROUPS["mxfp4"] // 2)
    return blocks.flatten(-2), _fp4.take_scales(tensors, "scales", "mxfp4", *blocks.shape[:-1])


def check(config: Config, name: Name = "") -> None:
    """The config has no setting that bears on the layout."""


def read(tensors: Tensors, config: Config | None = None, name: Name = "") -> Weight:
    """Gives `mxfp4`, from `blocks` [N, K / 32, 16]. It needs no `config`."""
    return _fp4.matrix("mxfp4", *_pairs_and_scales(tensors))


def read_stack(
    tensors: Tensors, config: Config | None = None, name: Name = "", *, interleaved: bool = False
) -> Weight:
    """From `blocks` [E, N, K / 32, 16]."""
    return _fp4.experts("mxfp4", *_pairs_and_scales(tensors, None), interleaved)
