"""The way back to a dense model."""

from typing import Any

import torch
from torch import nn

from nibblemm._torch.places import FLOAT_DTYPES
from nibblemm.torch import _description, _layers
from nibblemm.torch._experts import Experts, Extension, retract
from nibblemm.torch._linear import Linear
from nibblemm.torch._parameter import format_of
from nibblemm.torch._replace import restore_layer
from nibblemm.torch._routers import forget_routers
from nibblemm.torch._state import turned_if_conv1d


def _dense_weight(layer: Any, name: str, dtype: torch.dtype | None) -> nn.Parameter:
    weight = getattr(layer, name)
    dtype = dtype or weight.dtype
    is_turned = getattr(layer, "replaces_conv1d", False)
    if not is_turned and type(weight) is nn.Parameter and weight.dtype == dtype:
        return weight  # with its ties to other modules
    if format_of(weight):
        dense = weight.dequantize(dtype if dtype in FLOAT_DTYPES else torch.float32)
    else:
        dense = weight.detach().clone()
    return nn.Parameter(turned_if_conv1d(layer, dense).to(dtype).contiguous())


def _dequantize_experts(model: nn.Module, dtype: torch.dtype | None) -> None:
    found = [module for module in model.modules() if isinstance(module, Experts)]
    stacks = [(m, name, id(getattr(m, name))) for m in found for name in m._weight_names]
    made: dict[int, nn.Parameter] = {}
    for experts, name, identity in stacks:
        if identity not in made:
            made[identity] = _dense_weight(experts, name, dtype)
        setattr(experts, name, made[identity])
        if dtype and (bias := getattr(experts, f"{name}_bias", None)) is not None:
            bias.data = bias.data.to(dtype)
    for module in model.modules():
        if isinstance(module, Extension):
            retract(module)


def dequantize_model(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Makes each quantized layer and stack of experts dense and trainable, and returns the model.

    dtype: of those layers. By default that of each one's weight.
    """
    _layers.check_model(model)
    _description.check_whole(model)
    _description.mark_conv1d(model)
    names = [n for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, Linear)]
    weights = {name: id(model.get_submodule(name).weight) for name in names}
    made: dict[int, nn.Parameter] = {}
    for name in names:
        if isinstance(layer := model.get_submodule(name), Linear):
            if weights[name] not in made:
                made[weights[name]] = _dense_weight(layer, "weight", dtype)
            if dtype and layer.bias is not None:
                layer.bias.data = layer.bias.data.to(dtype)
            restore_layer(model, name, made[weights[name]])
    _dequantize_experts(model, dtype)
    for module in model.modules():
        _description.forget_quantizer(module)
        forget_routers(module)
    return model


def dequantize_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the `dequantize` of transformers' and diffusers' models."""
    if _description.is_ours(model):
        return dequantize_model(model, *args, **kwargs)
    return original(model, *args, **kwargs)


def dequantize_copies(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the method in which peft copies a module of `modules_to_save`, to train it whole."""
    original(wrapper, *args, **kwargs)
    if not _description.is_ours(wrapper.modules_to_save):
        return
    trains = {name: parameter.requires_grad for name, parameter in wrapper.named_parameters()}
    dequantize_model(wrapper.modules_to_save)
    for name, parameter in wrapper.named_parameters():
        parameter.requires_grad = trains[name]
