"""Choosing a model's layers, and replacing them."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from nibblemm._dtypes import FLOATS
from nibblemm._files import blaming
from nibblemm._format import make_format
from nibblemm._tensors import TORCH_DTYPES
from nibblemm._weight import Weight
from nibblemm.torch._linear import Linear, dense_matrix, is_conv1d, is_linear
from nibblemm.torch._offload import offloading_hooks

Schemes: TypeAlias = str | Mapping[str, str | None]
"""One scheme, or schemes by patterns of layer names. The first match counts; None is dense."""
Filter: TypeAlias = Callable[[str, nn.Module], bool]

_LARGEST_BLOCK = 32768


def identity(tensor: Tensor) -> Hashable:
    """The same for tensors that are tied."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def patterns_of(schemes: Schemes) -> dict[str, str | None]:
    """Checks the names, and puts them in lower case."""
    patterns = schemes if isinstance(schemes, Mapping) else {"*": schemes}
    return {
        pattern: None if scheme is None else make_format(scheme, 1, _LARGEST_BLOCK).scheme
        for pattern, scheme in patterns.items()
    }


def _fitted(scheme: str, k: int) -> str:
    """The scheme with the largest rotation, up to its own, that divides K."""

    def shrink(suffix: re.Match[str]) -> str:
        block = min(int(suffix[1]), k & -k)
        return f"-h{block}" if block > 1 else ""

    return re.sub(r"-h(\d+)$", shrink, scheme)


def obstacle(name: str, layer: Any, parent: nn.Module) -> str | None:
    if isinstance(layer, Linear):
        return "already quantized"
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads the weight itself"
    if not is_conv1d(layer) and type(layer).forward is not nn.Linear.forward:
        return f"{type(layer).__name__} has a forward of its own"
    if type(layer.weight) is not nn.Parameter:
        return "the weight is not a plain parameter"
    if layer.weight.dtype not in map(TORCH_DTYPES.get, FLOATS):
        return f"the weight is {layer.weight.dtype}"
    if not layer.weight.numel():
        return "the weight is empty"
    if offloading_hooks(getattr(layer, "_hf_hook", None)):
        return "offloaded: quantize first, then offload"
    return "a LoRA adapter" if re.search(r"(^|\.)lora_[AB]\.", name) else None


def _other_matrices(name: str, module: nn.Module) -> dict[str, str]:
    """Large parameters of modules that are not linear layers."""
    found = {}
    for key, parameter in module.named_parameters(name, recurse=False):
        if parameter.ndim == 3 and not hasattr(module, "kernel_size") and min(parameter.shape) > 1:
            found[key] = "a 3-D parameter, as of a mixture of experts"
        elif parameter.ndim >= 2:
            found[key] = f"a parameter of {type(module).__name__}, which is not a linear layer"
    return found


def choose_layers(
    model: nn.Module, schemes: Schemes, wanted: Filter | None
) -> tuple[dict[str, str], dict[str, str]]:
    """By name: the scheme of each layer to quantize, and why each other matrix stays as it is."""
    patterns = patterns_of(schemes)
    layers, chosen = [], {}
    left: dict[str, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not is_linear(module):
            left |= _other_matrices(name, module)
            continue
        layers.append(name)
        scheme = next((s for pattern, s in patterns.items() if fnmatchcase(name, pattern)), None)
        if reason := obstacle(name, module, model.get_submodule(name.rpartition(".")[0])):
            left[name] = reason
        elif scheme is None or (wanted and not wanted(name, module)):
            left[name] = "not selected"
        else:
            n, k = dense_matrix(module).shape
            with blaming(name):
                chosen[name] = make_format(_fitted(scheme, k), n, k).scheme
    for pattern in patterns.keys() - {"*"}:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise ValueError(f"the pattern {pattern!r} matches the name of no linear layer")
    for name, other in _unmatched_ties(model, chosen).items():
        del chosen[name]
        left[name] = f"tied to {other}"
    return chosen, left


def _unmatched_ties(model: nn.Module, chosen: dict[str, str]) -> dict[str, str]:
    """Layers whose weight also serves something that would not get the same quantized weight."""

    def outcome(key: str) -> tuple[str, bool] | None:
        name = key.removesuffix(".weight")
        return (chosen[name], is_conv1d(model.get_submodule(name))) if name in chosen else None

    ties = defaultdict(list)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        ties[identity(parameter)].append(key)
    return {
        key.removesuffix(".weight"): other
        for keys in ties.values()
        for key in filter(outcome, keys)
        for other in keys
        if outcome(other) != outcome(key)
    }


def replace_layer(model: nn.Module, name: str, weight: Weight) -> Linear:
    """Puts a quantized layer in a dense one's place, with its bias, its mode and its hooks."""
    old: Any = model.get_submodule(name)
    if isinstance(old, Linear):  # inside a module that the model holds under two names
        return old
    layer = Linear(weight, old.bias, dtype=old.weight.dtype).train(old.training)
    for key, hooks in vars(old).items():
        if key.startswith(("_forward_", "_backward_", "_is_full_backward")):
            setattr(layer, key, hooks)
    if hasattr(old, "_hf_hook"):
        sys.modules["accelerate.hooks"].add_hook_to_module(layer, old._hf_hook)
    model.set_submodule(name, layer)
    return layer


def is_within(name: str, parts: Iterable[str]) -> bool:
    """Whether a dotted name has one of `parts`, as transformers matches modules kept in fp32."""
    return any(f".{part}." in f".{name}." for part in parts)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise TypeError(f"model is a {kind}; it must be a module, such as a pipeline's transformer")
    if is_linear(model):
        raise TypeError("model is one layer, which cannot be replaced: use Linear.from_dense")


def check_finite(name: str, dense: Tensor) -> None:
    if not dense.is_meta and not all(map(torch.isfinite, torch.aminmax(dense))):
        raise ValueError(f"{name}: the weight holds a value that is not finite")


def note_quantized(model: nn.Module) -> None:
    """Lets a model of transformers' save a checkpoint that `from_pretrained` reads."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(model, modeling.PreTrainedModel):
        from nibblemm.torch.transformers import adopt

        adopt(model)
