"""The quantization config of a model of transformers' or diffusers', and whether it would load."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nibblemm._files import version_for
from nibblemm.torch._dense import dense_matrix, is_conv1d, is_linear, place_of, quantized_shape
from nibblemm.torch._holder import Holder, holds_quantized
from nibblemm.torch._linear import Linear
from nibblemm.torch._offload import check_in_memory
from nibblemm.torch._parameter import format_of
from nibblemm.torch._scaled_activation import ScaledActivation, scaled_activations

METHOD = "nibblemm"
CONFIG_KEY = "quantization_config"


def method_of(model: Any) -> str | None:
    """That of the quantization config which the model carries."""
    config = getattr(getattr(model, "config", None), CONFIG_KEY, None)
    if isinstance(config, Mapping):
        return config.get("quant_method")
    return getattr(config, "quant_method", None)


def is_ours(model: nn.Module) -> bool:
    return method_of(model) == METHOD or any(
        isinstance(module, Holder | ScaledActivation)
        or any(map(format_of, module.parameters(recurse=False)))
        for module in model.modules()
    )


def forget_quantizer(model: Any) -> None:
    """Removes what `from_pretrained` noted on a model, and on its config."""
    if method_of(model) != METHOD:
        return
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    if isinstance(model.config, Mapping):  # diffusers
        model._internal_dict = with_entry(model.config, None)
    else:
        delattr(model.config, CONFIG_KEY)
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)


def check_whole(model: nn.Module) -> None:
    check_in_memory(model)
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and hasattr(layer, "mesh") and layer.mesh.size() > 1:  # type: ignore[operator]
            raise ValueError(f"{name} is quantized and cut among ranks: use the model before that")


def _fresh(model: Any) -> nn.Module | None:
    """The model that `from_pretrained` would build, and then fill."""
    with torch.device("meta"), torch.random.fork_rng([]):
        try:
            if isinstance(model.config, Mapping):  # diffusers
                return type(model).from_config(dict(with_entry(model.config, None)))
            return type(model)(copy.deepcopy(model.config))
        except TypeError:  # its constructor takes further arguments, which only its user knows
            return None


def mark_conv1d(model: nn.Module, fresh: nn.Module | None = None) -> None:
    """A layer made by hand, or pickled by release 0.1.0, does not know what it replaced."""
    if fresh is None and hasattr(model, "base_model_prefix") and is_ours(model):
        fresh = _fresh(model)
    layers = _linear_layers(model)
    for name, dense in _linear_layers(fresh).items() if fresh is not None else ():
        if isinstance(layers.get(name), Linear):
            layers[name].replaces_conv1d = is_conv1d(dense)


def _linear_layers(model: nn.Module) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules(remove_duplicate=False) if is_linear(m)}


def _check_against(model: nn.Module, fresh: nn.Module) -> None:
    layers, wanted = _linear_layers(model), _linear_layers(fresh)
    kind = type(model).__name__
    for name, layer in layers.items():
        if not isinstance(layer, Linear):
            continue
        if name not in wanted:
            # An added layer, such as a fused projection, is passed over in a dense model too.
            if name in dict(fresh.named_modules()) or wanted.keys() - layers.keys():
                raise ValueError(
                    f"{name} is quantized, but {kind}.from_pretrained builds no linear layer "
                    "there. Merge or remove any adapters, or use nibblemm.torch.save_model"
                )
        elif (shape := dense_matrix(wanted[name]).shape) != layer.weight.shape:
            raise ValueError(
                f"{name} is quantized as {[*layer.weight.shape]}, but the config of {kind} "
                f"makes it {[*shape]}. Use nibblemm.torch.save_model"
            )


def _check_stack(model: nn.Module, fresh: nn.Module, place: str, shape: tuple[int, ...]) -> None:
    if quantized_shape(fresh, place) != shape:
        raise ValueError(
            f"{place} is quantized as {[*shape]}, but {type(model).__name__}.from_pretrained "
            "builds no such experts there. Remove any adapters, or use nibblemm.torch.save_model"
        )


def entry_for(model: Any) -> dict[str, Any] | None:
    """The quantization config that describes the model as it is now, once it is found to load."""
    check_whole(model)
    formats = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for key, parameter in module.named_parameters(name, recurse=False):
            if not (fmt := format_of(parameter)):
                continue
            if not holds_quantized(module, key.rpartition(".")[2]):
                raise ValueError(f"{key} is quantized, but is not the weight of nibblemm's Linear")
            if parameter.is_meta:
                raise ValueError(f"{key} is quantized on the meta device, which holds no values")
            formats[place_of(key)] = fmt
    layers = defaultdict(list)
    for place, fmt in formats.items():
        layers[fmt.key].append(place)
    if layers and method_of(model) not in (None, METHOD):
        raise ValueError(f"the model is quantized by both nibblemm and {method_of(model)}")
    if (fresh := _fresh(model)) is not None:
        _check_against(model, fresh)
        for place, fmt in formats.items():
            if fmt.experts:
                _check_stack(model, fresh, place, fmt.shape)
        mark_conv1d(model, fresh)
    version = version_for(formats.values())
    entry = {"quant_method": METHOD, "format_version": version, "layers": dict(layers)}
    if widths := scaled_activations(model):
        return entry | {"scaled_activations": widths}
    return entry if layers else None


def with_entry(config: Any, entry: Any) -> Any:
    """A copy of a config of diffusers', which is frozen."""
    others = {key: value for key, value in config.items() if key != CONFIG_KEY}
    return type(config)(others | ({CONFIG_KEY: entry} if entry else {}))
