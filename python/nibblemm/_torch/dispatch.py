"""The way of a call on tensors: through torch's dispatcher only if something records it."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from nibblemm._dtypes import F32, dtype_id
from nibblemm._format import Format
from nibblemm._gate import GATE_FLAGS, output_cols
from nibblemm._launch import quantize_rows
from nibblemm._place import Array
from nibblemm._product import RULES, Product, check_rows
from nibblemm._torch.eager import multiply_tensors
from nibblemm._torch.gate import apply_gate
from nibblemm._torch.ops import arguments_of, weight_arguments
from nibblemm._torch.places import TORCH_DTYPES
from nibblemm._torch.transforms import TransformableLinear


def _by_components(function: Any, x: Tensor) -> Tensor:
    """A function of rows, applied to those of a nested tensor."""
    if x.layout is torch.jagged:
        jagged: Any = x
        layout = jagged.offsets(), jagged.lengths(), jagged._ragged_idx
        extremes = jagged._maybe_min_seqlen, jagged._maybe_max_seqlen
        return torch.nested.nested_tensor_from_jagged(function(x.values()), *layout, *extremes)
    return torch.nested.as_nested_tensor([function(component) for component in x.unbind()])


def needs_dispatcher(x: Tensor) -> bool:
    """Whether something traces or transforms the call, or `x` has no memory of its own."""
    return (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def _refuse_tangents(*operands: Array | None) -> None:
    """torch would take the op's forward derivative for zero, and say nothing."""
    for operand in operands:
        if isinstance(operand, Tensor) and forward_ad.unpack_dual(operand).tangent is not None:
            raise NotImplementedError("a quantized product has no forward-mode derivative")


def _nested_linear(product: Product) -> Tensor:
    for name, array in product.operands.items():
        if array is not None and RULES[name].flag and RULES[name].follows_x:
            raise TypeError(f"{name} cannot go with a nested x; give the values of both")
    fmt, packed, x, *rest = product
    return _by_components(lambda rows: linear(Product(fmt, packed, rows, *rest)), x)  # type: ignore[arg-type]


def _gated_in_torch(product: Product) -> Tensor:
    """A gradient needs the sums, which the kernel does not keep."""
    fmt, packed, x, operands, out_dtype, _, flags = product
    output_cols(fmt, flags)
    rest = {**operands, "residual": None}
    y = apply_gate(linear(Product(fmt, packed, x, rest, F32, None, flags & ~GATE_FLAGS)), flags)
    if (residual := operands.get("residual")) is not None:
        dtype_id("residual", residual.dtype)
        y = y + check_rows(product, "residual", residual)
    default = x.dtype if operands.get("x_scales") is None else torch.float32
    return y.to(TORCH_DTYPES.get(out_dtype, default))


def linear(product: Product) -> Tensor:
    x, operands = product.x, product.operands
    if x.is_nested:
        return _nested_linear(product)
    if forward_ad._current_level >= 0:
        _refuse_tangents(x, *operands.values())
    needs_grad = False
    if is_grad_enabled():
        needs_grad = x.requires_grad
        for other in operands.values() if operands else ():  # any() would cost a microsecond
            if other is not None and getattr(other, "requires_grad", False):
                needs_grad = True
    if not needs_grad and not needs_dispatcher(x):
        return multiply_tensors(product)
    transformed = not is_dynamo_compiling() and _are_functorch_transforms_active()
    if product.flags & GATE_FLAGS and (needs_grad or transformed):
        return _gated_in_torch(product)
    if transformed:
        return TransformableLinear.apply(*arguments_of(product))
    return torch.ops.nibblemm.linear.default(*arguments_of(product))


def quantize_activations(
    fmt: Format, packed: Array, x: Tensor, pack: bool
) -> tuple[Tensor, Tensor]:
    if needs_dispatcher(x):
        weight = weight_arguments(fmt, packed)
        return torch.ops.nibblemm.quantize_activations.default(x.detach(), *weight, pack)
    return quantize_rows(fmt, packed, x, pack)
