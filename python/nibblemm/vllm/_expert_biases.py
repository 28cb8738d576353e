"""The biases of a layer of experts."""

from typing import Any

import torch
from torch import Tensor, nn

from nibblemm.vllm._expert_intake import ExpertIntake

NAMES = "w13_bias", "w2_bias"
"""For the two stacks."""


def create_biases(layer: Any, intake: ExpertIntake, loader: Any) -> None:
    """Those that come with stacks stay uncut, since the share is known only from the stack. They
    start as NaN, to show whether they came."""
    layer.register_buffer("gate_up_bias", None, persistent=False)
    if not intake.has_bias:
        return
    width, value = (
        (intake.width * intake.ranks, torch.nan) if intake.is_stacked else (intake.width, 0)
    )
    for name, n in zip(NAMES, ((1 + intake.is_gated) * width, intake.hidden), strict=True):
        values = torch.full((intake.experts, n), value, dtype=intake.dtype, device=intake.device)
        bias: Any = nn.Parameter(values, requires_grad=False)
        bias.weight_loader = loader
        layer.register_parameter(name, bias)


def store_bias(layer: Any, intake: ExpertIntake, is_down: bool, values: Tensor) -> None:
    """`values` has this rank's experts, uncut."""
    bias = getattr(layer, NAMES[is_down], None)
    wanted = "absent" if bias is None else [*bias.shape]
    if bias is None or values.shape != bias.shape:
        raise ValueError(
            f"a bias is {[*values.shape]} in the checkpoint, but {wanted} in the model"
        )
    bias.data.copy_(values)
    if is_down and intake.rank:  # the ranks' results are summed
        bias.data.zero_()


def order_bias(layer: Any, intake: ExpertIntake) -> None:
    """After each load. The parameter stays in the model's order, for the next one."""
    if not intake.has_bias:
        return
    if any(getattr(layer, name).isnan().any() for name in NAMES):
        raise ValueError(f"{layer.prefix}: the checkpoint lacks a bias of its experts")
    bias = intake.layout.separated(layer.w13_bias.data, -1)
    if intake.is_stacked:
        bias = torch.cat([half[:, intake.share] for half in bias.chunk(1 + intake.is_gated, 1)], 1)
    if layer.gate_up_bias is None:
        layer.gate_up_bias = bias
    else:
        layer.gate_up_bias.copy_(bias)
