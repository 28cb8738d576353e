"""Whether a layer or a stack of experts can be quantized, and in which scheme."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from nibblemm._format import make_format
from nibblemm._torch.places import FLOAT_DTYPES
from nibblemm.torch._dense import is_conv1d, is_linear
from nibblemm.torch._holder import holds_quantized
from nibblemm.torch._linear import Linear, is_quantized
from nibblemm.torch._offload import offloading_hooks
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


def canonical(scheme: str) -> str:
    """Checks the name, and puts it in lower case."""
    return make_format(scheme, 1, _LARGEST_BLOCK).scheme


def patterns_of(schemes: Schemes) -> dict[str, str | None]:
    patterns = schemes if isinstance(schemes, Mapping) else {"*": schemes}
    return {pattern: None if s is None else canonical(s) for pattern, s in patterns.items()}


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

    return re.sub(r"-h(\d+)\b", shrink, scheme)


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
    return _weight_obstacle(name, layer, "weight")


def stack_obstacle(place: str, experts: Any) -> str | None:
    name = place.rpartition(".")[2]
    if holds_quantized(experts, name):
        return "already quantized"
    if patched_forward(experts):
        return "the forward of the experts is patched"
    return _weight_obstacle(place, experts, name)


def _weight_obstacle(name: str, layer: Any, parameter: str) -> str | None:
    weight = layer._parameters.get(parameter)
    if type(weight) not in (nn.Parameter, WeightTensor):
        return "the weight is not a plain parameter"
    if weight.dtype not in FLOAT_DTYPES:
        return f"the weight is {weight.dtype}"
    if not weight.numel():
        return "the weight is empty"
    if offloading_hooks(getattr(layer, "_hf_hook", None)):
        return "offloaded: quantize first, then offload"
    if is_within(name, ["modules_to_save"]):
        return "peft trains it"
    return "a LoRA adapter" if re.search(r"(^|\.)lora_[AB]\.", name) else None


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
