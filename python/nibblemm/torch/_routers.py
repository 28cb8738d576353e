"""Release 0.1.0 quantized the routers that are linear layers, and its states must still load."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from nibblemm.torch._choice import A_ROUTER
from nibblemm.torch._dense import holder_of, is_linear, module_at
from nibblemm.torch._replace import replace_layer
from nibblemm.torch._state import weight_from


def _follow_state(block: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Pickles name this function."""
    for name, layer in block.named_children():
        if type(layer) is nn.Linear and f"{prefix}{name}.codes" in state:
            with suppress(KeyError, TypeError, ValueError):  # torch then reports the misfit
                weight = weight_from(state, f"{prefix}{name}.")
                if weight.shape == layer.weight.shape:
                    replace_layer(block, name, weight.to(layer.weight.device))


def forget_routers(block: nn.Module) -> None:
    hooks = block._load_state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if getattr(hook, "hook", 0) is _follow_state]:
        del hooks[key]


def let_routers_load(model: nn.Module, left: Mapping[str, str]) -> None:
    """A router that was left dense becomes quantized when a state holds it so."""
    for place, reason in left.items():
        if reason == A_ROUTER and is_linear(module_at(model, place)):
            block = holder_of(model, place)[0]
            forget_routers(block)
            block.register_load_state_dict_pre_hook(_follow_state)
