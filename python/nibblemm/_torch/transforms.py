"""The op `linear` under autograd, vmap and torch.func."""

from typing import Any

import torch
from torch import Tensor

from nibblemm._gate import GATE_FLAGS
from nibblemm._product import RULES
from nibblemm._torch.gate import refuse_gradient
from nibblemm._torch.grouped import sum_by_expert
from nibblemm._torch.ops import LINEAR_ARGUMENTS, library, product_of

_ADDENDS = ("bias", "residual")
"""The operands that are only added to the product, so that each gets Y's gradient."""


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, ctx.key, ctx.version = inputs[:4]
    product = product_of(*inputs)
    operands, ctx.has_gate = product.operands, product.flags & GATE_FLAGS
    x_scales = operands.get("x_scales")
    if x_scales is not None and (x.requires_grad or x_scales.requires_grad):
        raise ValueError("x is given as codes, so neither it nor x_scales can have a gradient")
    ctx.save_for_backward(packed, operands.get("ends"))
    ctx.x_dtype = x.dtype
    ctx.shapes = {name: each.shape for name, each in operands.items() if each is not None}


def _gradient(
    ctx: Any, name: str, grad: Tensor, packed: Tensor, ends: Tensor | None
) -> Tensor | None:
    weight = packed, ctx.key, ctx.version
    if name == "x":  # rounding it counts as the identity: the straight-through estimate
        if ends is not None:
            return torch.ops.nibblemm.grouped_gradient(grad.to(ctx.x_dtype), *weight, ends)
        return grad.to(ctx.x_dtype) @ torch.ops.nibblemm.dequantize(*weight, ctx.x_dtype)
    if name == "bias" and ends is not None:
        return sum_by_expert(grad.float(), ends).view(ctx.shapes[name])
    if name not in _ADDENDS:
        return None
    if RULES[name].follows_x:
        return grad
    return grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).reshape(ctx.shapes[name])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.has_gate:
        refuse_gradient()
    wanted = zip(LINEAR_ARGUMENTS, ctx.needs_input_grad, strict=False)
    saved = ctx.saved_tensors  # checkpointing unpacks them only once
    return tuple(_gradient(ctx, name, grad, *saved) if needed else None for name, needed in wanted)


def _linear_of_batches(info: Any, axes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    """Under vmap, a batch of X is more rows. Batches of other operands go one by one."""
    linear = torch.ops.nibblemm.linear.default
    operands = product_of(x, *rest).operands.items()
    has_rows = any(
        each is not None and (RULES[name].follows_x or name == "ends") for name, each in operands
    )
    if all(axis is None for axis in axes[1:]) and not has_rows:
        return linear(x.movedim(axes[0], 0), *rest), 0
    given = list(zip((x, *rest), axes, strict=True))
    results = [
        linear(*(each if axis is None else each.select(axis, i) for each, axis in given))
        for i in range(info.batch_size)
    ]
    return torch.stack(results), 0


torch.library.register_autograd(
    "nibblemm::linear", _linear_backward, setup_context=_keep_for_backward, lib=library
)
torch.library.register_vmap("nibblemm::linear", _linear_of_batches, lib=library)


class TransformableLinear(torch.autograd.Function):
    """The op for torch.func, which cannot use a gradient that was registered with it."""

    generate_vmap_rule = True
    setup_context = staticmethod(_keep_for_backward)
    backward = staticmethod(_linear_backward)  # type: ignore[assignment]

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return torch.ops.nibblemm.linear.default(*arguments)
