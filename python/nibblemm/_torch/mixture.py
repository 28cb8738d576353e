"""A mixture of experts on tensors: one op, or else torch's own around two products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from nibblemm._dtypes import F32
from nibblemm._gate import gate_flags
from nibblemm._mixture import Formula, Mixture, run_mixture
from nibblemm._product import Product
from nibblemm._torch import dispatch
from nibblemm._torch.gate import apply_gate, refuse_gradient
from nibblemm._torch.ops import check_devices, declare, format_of, weight_arguments


def _mixture_of(x: Tensor, *rest: Any) -> Mixture:
    first, second = ((format_of(*rest[at + 1 : at + 3]), rest[at]) for at in (0, 3))
    return Mixture(x, first, second, *rest[6:10], Formula(*rest[10:15]), rest[15])  # type: ignore[call-arg]


def _fake_moe(*arguments: Any) -> Tensor:
    x, (_, gate_up), (_, down), ids, weights, *_ = _mixture_of(*arguments)
    check_devices(gate_up, x=x, down=down, ids=ids, weights=weights)
    return x.new_empty(x.shape)


declare(
    "moe(Tensor x, Tensor gate_up, str gate_up_format, int gate_up_version, Tensor down, "
    "str down_format, int down_version, Tensor ids, Tensor weights, Tensor? gate_up_bias, "
    "Tensor? down_bias, str activation, float limit, float alpha, float beta, "
    "bool weights_on_input, int flags) -> Tensor",
    lambda *arguments: run_mixture(_mixture_of(*arguments)),
    _fake_moe,
    refuse_gradient,
)


def _composed(mixture: Mixture, function: Callable[[Tensor], Tensor] | None) -> Tensor:
    """Slower, but autograd can follow it, and it can call a model's own gate."""
    x, gate_up, down, ids, weights, gate_up_bias, down_bias, formula, flags = mixture
    experts, k, hidden = gate_up[0].experts, ids.shape[-1], x.shape[-1]
    counts = ((ids >= 0) & (ids < experts)).flatten()
    keys, order = torch.where(counts, ids.flatten(), experts).sort(stable=True)
    each = torch.arange(experts, dtype=keys.dtype, device=keys.device)
    ends = torch.searchsorted(keys, each, right=True, out_int32=True)
    weights = torch.where(counts, weights.flatten().float(), 0)[:, None]

    def multiply(rows: Tensor, stack: Any, bias: Tensor | None, dtype: int = 0) -> Tensor:
        operands = {"ends": ends, "bias": bias}
        return dispatch.linear(Product(stack[0], stack[1], rows, operands, dtype, None, flags))

    rows = x.reshape(-1, hidden)[order // k]
    if formula.weights_on_input:
        rows = (rows * weights[order]).to(x.dtype)
    if function:
        rows = function(multiply(rows, gate_up, gate_up_bias))
        if rows.shape[1:] != (down[0].k,):
            raise ValueError(f"activation gave the shape {tuple(rows.shape)}; I is {down[0].k}")
    else:
        gate = gate_flags(formula.activation, gate_up[0].n > down[0].k)
        sums = multiply(rows, gate_up, gate_up_bias, F32)
        rows = apply_gate(sums, gate, formula.limit, formula.alpha, formula.beta).to(x.dtype)
    picks = multiply(rows, down, down_bias)[order.argsort()].float()
    picks = (picks if formula.weights_on_input else picks * weights).view(-1, k, hidden)
    return sum(picks.unbind(1)[1:], picks[:, 0]).to(x.dtype).view(x.shape)


def moe(mixture: Mixture, function: Callable[[Tensor], Tensor] | None) -> Tensor:
    x, gate_up, down, ids, weights, gate_up_bias, down_bias, formula, flags = mixture
    for name, array in (("ids", ids), ("weights", weights)):
        if not isinstance(array, Tensor):
            raise TypeError(f"{name} is a NumPy array, but x is a tensor")
    inputs = x, weights, gate_up_bias, down_bias
    needs_grad = torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in inputs)
    transformed = not is_dynamo_compiling() and _are_functorch_transforms_active()
    if function or needs_grad or transformed or forward_ad._current_level >= 0:
        return _composed(mixture, function)
    if not dispatch.needs_dispatcher(x):
        return run_mixture(mixture)
    stacks = *weight_arguments(*gate_up), *weight_arguments(*down)
    return torch.ops.nibblemm.moe.default(
        x, *stacks, ids, weights, gate_up_bias, down_bias, *formula, flags
    )
