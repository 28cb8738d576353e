"""A function's syntax tree, and what its names stand for before it runs."""

import ast
import functools
import inspect
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from nibblemm.torch._fusion.flow import Value, known

MISSING = object()
_UNREAD = (ast.ClassDef, ast.AsyncFunctionDef, ast.Yield, ast.YieldFrom, ast.Nonlocal)
"""With these, or with a closure, code does not run in the order in which it is written."""
_HARMLESS = ("transformers.utils.deprecation", "kernels.")
"""Where the decorators come from that hand a forward's tensors on as they are."""


@functools.lru_cache(maxsize=1024)
def _parse(code: CodeType, _file: str) -> ast.FunctionDef | None:
    try:
        text = inspect.getsource(code)
        # A method stays indented, since the lines of a string in it may not be.
        tree: Any = ast.parse("if 1:\n" + text if text[0].isspace() else text)
    except (OSError, SyntaxError):
        return None
    found = tree.body[0].body[0] if isinstance(tree.body[0], ast.If) else tree.body[0]
    if not isinstance(found, ast.FunctionDef) or found.name != code.co_name:
        return None
    for node in (node for statement in found.body for node in ast.walk(statement)):
        is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
        if isinstance(node, _UNREAD) or (is_function and names_in(node) & {*code.co_cellvars}):
            return None
    return found


def tree_of(function: Any) -> ast.FunctionDef | None:
    """None if it has no source that can be followed."""
    if not isinstance(function, FunctionType):
        return None
    return _parse(function.__code__, function.__code__.co_filename)


def undecorated(function: Any) -> Any:
    """None if a decorator might look at the result."""
    while hasattr(function, "__wrapped__"):
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_HARMLESS):
            return None
        function = function.__wrapped__
    return function


def member(owner: Any, name: str) -> Any:
    """An attribute, if it can be had without running code."""
    if isinstance(owner, nn.Module) and name in owner._modules:
        return owner._modules[name]
    if name in getattr(owner, "__dict__", ()):
        return vars(owner)[name]
    method = inspect.getattr_static(type(owner), name, None)
    is_method = isinstance(method, FunctionType) and not isinstance(owner, ModuleType | type)
    return MethodType(method, owner) if is_method else MISSING  # type: ignore[arg-type]


def lacks(owner: Any, name: str) -> bool:
    """Whether it is a module that has nothing of this name to call."""
    is_module = isinstance(owner, nn.Module)
    return is_module and member(owner, name) is MISSING and not hasattr(type(owner), name)


def attribute(owner: Value, name: str) -> Value:
    return known(member(owner.thing, name), None if owner.path is None else (*owner.path, name))


def names_in(node: ast.AST, context: type = ast.AST) -> set[str]:
    found = (name for name in ast.walk(node) if isinstance(name, ast.Name))
    return {name.id for name in found if isinstance(name.ctx, context)}


def _present(node: ast.expr, variables: dict[str, Value]) -> Any:
    match node:
        case ast.Name(name) if name in variables and variables[name].kind == "known":
            return variables[name].thing
        case ast.Attribute(owner, name):
            return member(_present(owner, variables), name)
    return MISSING


def holds_now(test: ast.expr, variables: dict[str, Value]) -> bool | None:
    """What a condition on a module's attributes gives today. None if that cannot be told."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            return None if (found := holds_now(inner, variables)) is None else not found
        case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
            thing = _present(left, variables)
            return None if thing is MISSING else (thing is None) == isinstance(operator, ast.Is)
    thing = _present(test, variables)
    return thing if isinstance(thing, bool) else None


def literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (TypeError, ValueError):
        return MISSING
