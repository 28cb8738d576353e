"""Moves an MLP's activation and gate into the product before them, which saves a kernel."""

from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase

from nibblemm.vllm._method import NibblemmLinearMethod
from nibblemm.vllm._version import untested_version

_KNOWN_CODE = "torch.", "transformers.", "vllm.model_executor."
_PAIR_OF_BLOCKS = 128
"""Of rows of W. Where N is no multiple of it, the gate would need a kernel of its own anyway."""


class _Caller(nn.Module):
    """fx would trace the `forward` of the MLP's class, and vLLM gives some MLPs their own."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Any:
        return self.mlp(x)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, LinearBase) or _activation_of(m) is not None


def _activation_of(module: Any) -> str | None:
    if type(module) is GeluAndMul:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return "silu" if type(module) is SiluAndMul else None


def _can_gate(layer: Any) -> bool:
    return (
        type(layer).forward is ColumnParallelLinear.forward
        and not layer.gather_output
        and isinstance(layer.quant_method, NibblemmLinearMethod)
        and layer.quant_method.is_one_product()
        and not layer.quant_method.gate
        and layer.quant_method.formats[0].n % _PAIR_OF_BLOCKS == 0
        and _gains_on(layer.weight.device)
    )


def _gains_on(device: torch.device) -> bool:
    """The tall tiles of other cards cannot apply a gate, so a prefill would lose."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def _only_user(node: fx.Node, is_pair: bool) -> fx.Node | None:
    """Of a layer's output, which may come in a pair with its bias."""
    users = [user for user in node.users if user.target is not getitem or user.users]
    if len(users) != 1:
        return None
    if not is_pair:
        return users[0]
    is_output = users[0].target is getitem and users[0].args[1] == 0
    return _only_user(users[0], False) if is_output else None


def _fuse(mlp: nn.Module) -> None:
    caller = _Caller(mlp)
    try:
        graph = _Tracer().trace(caller)
    except Exception:  # it takes more arguments, or branches on a tensor
        return
    calls = graph.find_nodes(op="call_module")
    names = [call.target for call in calls]
    once: dict[fx.Node, Any] = {
        c: caller.get_submodule(c.target) for c in calls if names.count(c.target) == 1
    }
    for call, layer in once.items():
        user = _only_user(call, layer.return_bias) if _can_gate(layer) else None
        if user and (name := _activation_of(once.get(user))):
            layer.quant_method.apply_gate(name)
            caller.set_submodule(str(user.target), nn.Identity())


def _calls_only_whole_mlps(module: nn.Module) -> bool:
    """The models in `vllm.models` call an MLP's layers from outside it, and unknown code might."""
    is_known = type(module).__module__.startswith(_KNOWN_CODE)
    return is_known and not any(c.__module__.startswith("vllm.models.") for c in type(module).mro())


def fuse_gates(module: nn.Module) -> None:
    """Only where a trace shows that nothing but the activation reads the product."""
    if untested_version() or not _calls_only_whole_mlps(module):
        return
    if any(map(_can_gate, module.children())) and any(map(_activation_of, module.modules())):
        _fuse(module)
    for child in module.children():
        fuse_gates(child)
