"""Putting one layer in another's place, with all that was attached to it."""

import re
import sys
from typing import Any

import torch
from torch import nn

from nibblemm._weight import Weight
from nibblemm.torch._dense import holder_of, is_conv1d, is_stack, layout_of
from nibblemm.torch._experts import extend
from nibblemm.torch._holder import holds_quantized
from nibblemm.torch._linear import Linear, is_quantized
from nibblemm.torch._parameter import parameter_of

_OF_ONE_CLASS = {
    *("_parameters", "in_features", "out_features", "nf", "nx"),
    *("kernel_config", "overlap", "replaces_conv1d", "is_fused", "follows_norm"),
    *("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"),
}


def patched_forward(layer: nn.Module) -> Any:
    """A forward that was set on the instance, other than that of accelerate's hook; or None."""
    forward = vars(layer).get("_old_forward" if hasattr(layer, "_hf_hook") else "forward")
    return None if getattr(forward, "__func__", None) is type(layer).forward else forward


def _substitute(model: nn.Module, name: str, old: Any, new: nn.Module) -> None:
    vars(new).update({key: value for key, value in vars(old).items() if key not in _OF_ONE_CLASS})
    vars(new)["_parameters"] = old._parameters | new._parameters
    if forward := patched_forward(old):
        # The patch calls on the old layer, which must now use the new one's weight.
        new.forward, vars(old)["_parameters"] = forward, new._parameters
    if hasattr(old, "_hf_hook"):
        sys.modules["accelerate.hooks"].add_hook_to_module(new, old._hf_hook)
    model.set_submodule(name, new)
    _redirect_references(model, name, old, new)
    if is_conv1d(old) != is_conv1d(new):
        _tell_adapters(model, name, is_conv1d(new))


def _redirect_references(model: nn.Module, name: str, old: nn.Module, new: nn.Module) -> None:
    """A module may also keep its layers in a plain list, and call them from there."""
    path = name.split(".")
    for depth in range(len(path)):
        attributes = vars(model.get_submodule(".".join(path[:depth])))
        for key, held in attributes.items():
            if held is old:
                attributes[key] = new
            elif type(held) is tuple and any(item is old for item in held):
                attributes[key] = tuple(new if item is old else item for item in held)
            elif isinstance(held, list | dict) and key != "_modules":
                items = held.items() if isinstance(held, dict) else enumerate(held)
                for index in [index for index, item in items if item is old]:
                    held[index] = new


def _tell_adapters(model: nn.Module, name: str, is_transposed: bool) -> None:
    """peft's wrappers note whether their layer's weight is [K, N], and merge into it that way."""
    wrapper = re.sub(r"(^|\.)base_layer(\.base_layer)*$", "", name)
    for module in model.get_submodule(wrapper).modules():
        if "fan_in_fan_out" in vars(module):
            vars(module)["fan_in_fan_out"] = is_transposed


def replace_layer(model: nn.Module, name: str, weight: Weight) -> Linear:
    """Puts a quantized layer in a dense one's place. It takes over the bytes of `weight`."""
    old: Any = model.get_submodule(name)
    if is_quantized(old):  # inside a module that the model holds under two names
        return old
    layer = Linear._standing_for(old, weight)
    if isinstance(old, Linear):  # which a write had made dense
        old.weight = layer.weight
        return old
    _substitute(model, name, old, layer)
    return layer


def _replace_stack(model: nn.Module, place: str, weight: Any) -> Any:
    experts, name = holder_of(model, place)
    if not holds_quantized(experts, name):  # the model may hold them under two names
        if not isinstance(weight, nn.Parameter):
            weight = parameter_of(weight, getattr(experts, name).dtype, layout_of(experts, name))
        extend(experts, holder_of(model, place.rpartition(".")[0])[0])
        setattr(experts, name, weight)
    return getattr(experts, name)


def put_weight(model: nn.Module, place: str, weight: Weight) -> Any:
    """Quantizes a layer or a stack with the bytes of `weight`, and returns its new parameter."""
    if is_stack(model, place):
        return _replace_stack(model, place, weight)
    return replace_layer(model, place, weight).weight


def restore_layer(model: nn.Module, name: str, weight: nn.Parameter) -> None:
    """Puts the dense layer back in a quantized one's place. `weight` is in that layer's order."""
    old: Any = model.get_submodule(name)
    with torch.device("meta"):
        if old.replaces_conv1d:
            from transformers.pytorch_utils import Conv1D

            dense = Conv1D(old.out_features, old.in_features)
        else:
            dense = nn.Linear(old.in_features, old.out_features)
    dense.weight, dense.bias = weight, old.bias
    _substitute(model, name, old, dense)
