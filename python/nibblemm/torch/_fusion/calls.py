"""Reading a module's forward, and following its calls into submodules, methods and helpers."""

import ast
import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from nibblemm.torch._fusion.flow import Flow, Value, known
from nibblemm.torch._fusion.pending import ACTIVATIONS
from nibblemm.torch._fusion.source import attribute, lacks, member, tree_of, undecorated
from nibblemm.torch._fusion.statements import Body
from nibblemm.torch._fusion.watch import obstacle
from nibblemm.torch._linear import Linear, is_quantized

_DEEPEST = 12
_FUNCTIONS = [
    *((function, "activation") for function in ACTIVATIONS),
    (functional.dropout, "dropout"),
    (functional.layer_norm, "norm"),
    (functional.rms_norm, "norm"),
    (torch.rsqrt, "norm"),  # of one that is written out
]
_METHODS = {"to": "cast", "type_as": "cast", "contiguous": "cast"}
Keywords = dict[str | None, Value]
"""None stands for arguments that are unpacked."""


def _entered(owner: Value) -> Value:
    return Value("known", thing=owner.thing, path=owner.path, is_entered=True)


def _has_own_call(module: nn.Module) -> bool:
    return type(module).__call__ is not nn.Module.__call__


class _Reader(Body):
    depth = 0

    def call(self, node: ast.Call) -> Value:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else None
        callee = self.value(node.func.value if method else node.func)  # type: ignore[attr-defined]
        args = [self.value(arg) for arg in node.args]
        named: Keywords = {}
        for keyword in node.keywords:
            given = self.value(keyword.value)
            named[keyword.arg] = (
                self.flow.unknown([named[None], given]) if keyword.arg in named else given
            )
        operands = [*args, *named.values()]
        if method and callee.kind != "known":
            return self.method(callee, method, args, named)
        if method and lacks(callee.thing, method):  # this branch is for another configuration
            return self.flow.add("other", operands)
        callee = attribute(callee, method) if method else callee
        is_followed = callee.kind == "known" and self.depth < _DEEPEST
        has_star = any(isinstance(arg, ast.Starred) for arg in node.args)
        result = self.follow(callee, args, named) if is_followed and not has_star else None
        return result or self.flow.unknown([callee, *operands])

    def method(self, owner: Value, name: str, args: list[Value], named: Keywords) -> Value:
        """Of what is most likely a tensor."""
        operands = [owner, *args, *named.values()]
        constants = [each.thing if each.kind == "known" else None for each in operands[1:]]
        if name == "chunk" and owner.kind == "product" and constants == [2, -1]:
            whole = self.flow.add("chunk", [owner], [owner])
            return Value("tuple", [self.flow.add("half", [whole], [whole]) for _ in range(2)])
        if name.endswith("_") or not hasattr(torch.Tensor, name):
            return self.flow.unknown(operands)
        return self.flow.add(
            _METHODS.get(name, "other"), operands, [] if name == "size" else [owner]
        )

    def follow(self, callee: Value, args: list[Value], named: Keywords) -> Value | None:
        thing, path = callee.thing, callee.path
        function = thing.func if isinstance(thing, functools.partial) and not thing.args else thing
        if args and (kind := next((k for f, k in _FUNCTIONS if f is function), None)):
            x = args[:1] * (kind != "norm")  # which `inplace` would write to
            return self.flow.add(kind, [*args, *named.values()], x, x)
        if isinstance(thing, FunctionType):  # a helper matters only if it can reach the layers
            has_module = any(each.path is not None for each in (*args, *named.values()))
            return self.enter(thing, args, named) if has_module else None
        if path is None:
            return None
        if isinstance(thing, MethodType):  # `path` leads to its owner, unless it was stored there
            owner = known(thing.__self__, path[:-1])
            is_own = path[-1] not in getattr(thing.__self__, "__dict__", ()) and self.is_at(owner)
            return self.enter(thing.__func__, [_entered(owner), *args], named) if is_own else None
        if isinstance(thing, nn.Module) and (obstacle(thing) or _has_own_call(thing)):
            return None
        result: Value | None
        if type(thing) is Linear and is_quantized(thing) and len(args) == 1 and not named:
            result = self.flow.add("product", args)
            result.thing, result.path = thing, path
        else:
            code = (
                type(thing).forward if isinstance(thing, nn.Module) else member(thing, "__call__")
            )
            result = self.enter(getattr(code, "__func__", code), [_entered(callee), *args], named)
        if result:
            self.note(path)
        return result

    def is_at(self, value: Value) -> bool:
        return functools.reduce(member, value.path or (), self.flow.followed[()]) is value.thing

    def note(self, path: tuple[str, ...]) -> None:
        followed = self.flow.followed
        for end in range(1, len(path) + 1):
            followed.setdefault(path[:end], member(followed[path[: end - 1]], path[end - 1]))

    def enter(self, function: Any, args: list[Value], named: Keywords) -> Value | None:
        function = undecorated(function)
        if not (tree := tree_of(function)):
            return None
        signature = inspect.signature(function)
        try:
            given = signature.bind_partial(*args, **{k: v for k, v in named.items() if k}).arguments
        except TypeError:
            return None
        unpacked = [named[None]] if None in named else []
        variables = {}
        for name in signature.parameters:
            value = given.get(name, ())
            if not isinstance(value, Value):  # a default, *args or **kwargs
                held = [*(value.values() if isinstance(value, dict) else value), *unpacked]
                value = self.flow.add("other", held, held)
            variables[name] = value
        self.flow.add("other", unpacked)
        inner = _Reader(self.flow, function, variables)
        inner.depth = self.depth + 1
        return inner.result_of(tree.body)


def read(module: nn.Module) -> Flow | None:
    """None if its forward cannot be read."""
    function = inspect.unwrap(type(module).forward)
    if not (tree := tree_of(function)):
        return None
    flow = Flow()
    flow.followed[()] = module
    names = list(inspect.signature(function).parameters)
    given = {name: flow.add("other", views=[known(module)]) for name in names}
    variables = given | {names[0]: known(module, ())}
    flow.unknown([_Reader(flow, function, variables).result_of(tree.body)])
    return flow
