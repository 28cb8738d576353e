"""The dense layers and experts that quantized ones can stand for.

A *place* is the name of a linear layer, or of a 3-D parameter that stacks experts.
"""

from typing import Any

from torch import Tensor, nn

from nibblemm.torch._layout import PLAIN, Layout


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is the linear layer of transformers' GPT-2, which holds its weight as [K, N]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def dense_matrix(layer: Any) -> Tensor:
    """A linear layer's weight, as [N, K]."""
    return layer.weight.T if is_conv1d(layer) else layer.weight


def dense_class(module: Any) -> Any:
    """The class that a module had before its experts were quantized."""
    return getattr(type(module), "_dense_class", type(module))


def is_llama4_experts(module: Any) -> bool:
    return dense_class(module).__name__ == "Llama4TextExperts"


def stack_names(module: Any) -> tuple[str, ...]:
    """Those of the first and the second product's weights, if transformers' registry of experts
    runs the module, or it is Llama 4's. Otherwise none."""
    origin = getattr(getattr(dense_class(module), "forward", None), "__globals__", {})
    if origin.get("__name__") != "transformers.integrations.moe" and not is_llama4_experts(module):
        return ()
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def layout_of(module: Any, name: str) -> Layout:
    """That of a module's parameter."""
    if name == "weight":
        return PLAIN
    is_interleaved = name == "gate_up_proj" and not getattr(module, "is_concatenated", True)
    return Layout(getattr(module, "is_transposed", is_llama4_experts(module)), is_interleaved)


def module_at(model: nn.Module, name: str) -> Any:
    """None if there is none."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def is_stack(model: nn.Module, place: str) -> bool:
    owner, _, name = place.rpartition(".")
    return name in stack_names(module_at(model, owner))


def key_at(model: nn.Module, place: str) -> str:
    """The name of the place's parameter."""
    return place if is_stack(model, place) else f"{place}.weight"


def place_of(key: str) -> str:
    return key.removesuffix(".weight")


def holder_of(model: nn.Module, key: str) -> tuple[Any, str]:
    """The module that holds a parameter, or None, and its name there."""
    owner, _, name = key.rpartition(".")
    return module_at(model, owner), name


def quantized_shape(model: nn.Module, key: str) -> tuple[int, ...] | None:
    """That of the `Weight` which can stand for a parameter; None if none can."""
    module, name = holder_of(model, key)
    if name in stack_names(module):
        return layout_of(module, name).turned(getattr(module, name).shape)
    return tuple(dense_matrix(module).shape) if name == "weight" and is_linear(module) else None
