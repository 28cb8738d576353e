"""Choosing which of a model's layers to quantize."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from nibblemm._files import blaming
from nibblemm._format import make_format
from nibblemm._torch.places import FLOAT_DTYPES
from nibblemm.torch._dense import dense_matrix, is_conv1d, is_linear
from nibblemm.torch._linear import Linear, is_quantized
from nibblemm.torch._offload import check_not_on_disk, offloading_hooks
from nibblemm.torch._parameter import WeightTensor
from nibblemm.torch._replace import patched_forward

Schemes: TypeAlias = str | Mapping[str, str | None]
"""One scheme, or schemes by patterns of layer names. The first match counts; None is dense."""
Filter: TypeAlias = Callable[[str, nn.Module], bool]

_LARGEST_BLOCK = 32768
_PLAIN_SUBCLASSES = ("FalconLinear",)
"""Those of nn.Linear whose own forward is x @ weight.T + bias too."""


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


def first_match(patterns: Mapping[str, str | None], name: str) -> str | None:
    return next((s for pattern, s in patterns.items() if fnmatchcase(name, pattern)), None)


def check_all_match(patterns: Iterable[str], names: list[str]) -> None:
    for pattern in set(patterns) - {"*"}:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"the pattern {pattern!r} matches the name of no linear layer")


def fitted(scheme: str, k: int) -> str:
    """The scheme with the largest rotation, up to its own, that divides K."""

    def shrink(suffix: re.Match[str]) -> str:
        block = min(int(suffix[1]), k & -k)
        return f"-h{block}" if block > 1 else ""

    return re.sub(r"-h(\d+)$", shrink, scheme)


def has_own_forward(layer: nn.Module) -> bool:
    return not is_conv1d(layer) and type(layer).forward not in (nn.Linear.forward, Linear.forward)


def obstacle(name: str, layer: Any, parent: nn.Module) -> str | None:
    if is_quantized(layer):
        return "already quantized"
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads the weight itself"
    if has_own_forward(layer) and type(layer).__name__ not in _PLAIN_SUBCLASSES:
        return f"{type(layer).__name__} has a forward of its own"
    if is_conv1d(layer) and patched_forward(layer):
        return "its forward is patched, and reads the weight as [K, N]"
    if type(layer.weight) not in (nn.Parameter, WeightTensor) or "weight" not in layer._parameters:
        return "the weight is not a plain parameter"
    if layer.weight.dtype not in FLOAT_DTYPES:
        return f"the weight is {layer.weight.dtype}"
    if not layer.weight.numel():
        return "the weight is empty"
    if offloading_hooks(getattr(layer, "_hf_hook", None)):
        return "offloaded: quantize first, then offload"
    if is_within(name, ["modules_to_save"]):
        return "peft trains it"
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
    model: nn.Module, schemes: Schemes, wanted: Filter | None, *, subclasses: bool = False
) -> tuple[dict[str, str], dict[str, str]]:
    """By name: the scheme of each layer to quantize, and why each other matrix stays as it is.

    subclasses: also take those with a forward of their own that is known to be the plain one.
    """
    check_not_on_disk(model)
    patterns = patterns_of(schemes)
    layers, chosen = [], {}
    left: dict[str, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not is_linear(module):
            left |= _other_matrices(name, module)
            continue
        layers.append(name)
        scheme = first_match(patterns, name)
        if reason := obstacle(name, module, model.get_submodule(name.rpartition(".")[0])):
            left[name] = reason
        elif has_own_forward(module) and not subclasses:
            left[name] = f"{type(module).__name__} has a forward of its own"
        elif scheme is None or (wanted and not wanted(name, module)):
            left[name] = "not selected"
        else:
            n, k = dense_matrix(module).shape
            with blaming(name):
                chosen[name] = make_format(fitted(scheme, k), n, k).scheme
    check_all_match(patterns, layers)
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
