"""The methods that a fused module holds in place of its class's, and what its copies get."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from nibblemm.torch._fusion.watch import function_of, is_ours
from nibblemm.torch._joint import moving_together


def _apply(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the method behind `to`."""
    with moving_together(module):
        return type(module)._apply(module, *args, **kwargs)


def _state(module: nn.Module) -> dict[str, Any]:
    """Without the methods: in a shallow copy, they would still run the original."""
    held = _held_by(module)
    return {name: v for name, v in type(module).__getstate__(module).items() if name not in held}


def _deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    if own := getattr(type(module), "__deepcopy__", None):
        return own(module, memo)
    other = memo[id(module)] = object.__new__(type(module))
    other.__setstate__(copy.deepcopy(type(module).__getstate__(module), memo))
    return other


def _replica(module: nn.Module) -> nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)
    unwrap(replica)
    return replica


_METHODS: dict[str, Callable[..., Any]] = {
    "_apply": _apply,
    "__getstate__": _state,
    "__deepcopy__": _deep_copy,
    "_replicate_for_data_parallel": _replica,
}


def _held_by(module: nn.Module) -> list[str]:
    own = vars(module)
    held = [name for name, f in _METHODS.items() if function_of(own.get(name)) is f]
    return held + ["forward"] * is_ours(own.get("forward"))


def wrap(module: nn.Module, forward: Callable[..., Any]) -> None:
    for name, method in (_METHODS | {"forward": forward}).items():
        vars(module)[name] = MethodType(method, module)


def unwrap(module: nn.Module) -> None:
    for name in _held_by(module):
        del vars(module)[name]
