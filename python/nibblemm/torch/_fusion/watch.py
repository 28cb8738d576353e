"""Whether a module still runs the code that `fuse` read."""

from types import MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as modules


class Expected(NamedTuple):
    """Something whose code was read. It names no module, so it serves copies and like blocks."""

    parent: int
    """Its place in the list of these, counted from 1. 0 is the module that was read."""
    name: str
    kind: Any
    forward: Any
    """Of its class, if it is a module."""
    children: int


def expect(parent: int, name: str, thing: Any) -> Expected:
    if isinstance(thing, nn.Module):
        return Expected(parent, name, type(thing), type(thing).forward, len(thing._modules))
    return Expected(parent, name, type(thing), None, 0)


def function_of(method: Any) -> Any:
    """None if it is no bound method. In torch 2.11, Dynamo's `getattr` misses `__func__`."""
    return method.__func__ if isinstance(method, MethodType) else None


def is_ours(forward: Any) -> bool:
    """`functools.wraps` copies the mark, but the copy then names another function."""
    function = function_of(forward)
    return function is not None and getattr(function, "fused", None) is function


def is_patched(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    if forward is None or is_ours(forward):
        return False
    return function_of(forward) is not type(module).forward


def has_hook(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks
    if hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return "forward" in module.__dict__ and is_patched(module)


def is_adapter(module: Any) -> bool:
    return type(module).__module__.startswith("peft.") and "base_layer" in module._modules


def obstacle(module: nn.Module) -> str | None:
    """What may see or change the module's input and output."""
    if is_adapter(module):
        return "an adapter"
    return "a hook" if has_hook(module) else None


def find(root: nn.Module, expected: tuple[Expected, ...]) -> tuple[list[Any] | None, bool]:
    """The root and all that is expected, or None if something else would run or watch. The second
    result says whether that includes peft's adapters, which leave X as it is."""
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return None, False
    found: list[Any] = [root]
    has_adapters = False
    for parent, name, kind, forward, children in expected:
        if forward is None:
            thing: Any = getattr(found[parent], name, None)
        else:
            thing = found[parent]._modules.get(name)
            if type(thing) is not kind and is_adapter(thing) and not has_hook(thing):
                thing, has_adapters = thing.base_layer, True
        if type(thing) is not kind:
            return None, False
        if forward is not None and (
            kind.forward is not forward or len(thing._modules) != children or has_hook(thing)
        ):
            return None, False
        found.append(thing)
    return found, has_adapters
