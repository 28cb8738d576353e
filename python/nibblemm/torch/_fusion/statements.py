"""Reading the statements of one function into a flow. It takes every branch, and runs nothing."""

import ast
import builtins
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from nibblemm.torch._fusion.flow import Flow, Value, known
from nibblemm.torch._fusion.source import MISSING, attribute, holds_now, literal, names_in

_OPERATORS: dict[type, str] = {ast.Add: "+", ast.Mult: "*"}
_FACTS = ("shape", "ndim", "dtype", "device")
_LONGEST_UNROLLED = 8


class Body:
    """One call of a function. A subclass says what the calls in it do."""

    def __init__(self, flow: Flow, function: Any, variables: dict[str, Value]) -> None:
        self.flow, self.globals, self.variables = flow, function.__globals__, variables
        self.results: list[Value] = []

    def call(self, node: ast.Call) -> Value:
        raise NotImplementedError

    def result_of(self, statements: list[ast.stmt]) -> Value:
        if self.block(statements) or not self.results:
            self.results.append(known(None))
        return self.flow.either(self.results)

    def block(self, statements: list[ast.stmt]) -> bool:
        """Whether control may reach its end."""
        return all(map(self.statement, statements))

    @contextlib.contextmanager
    def branch(self, is_taken: bool | None = None) -> Iterator[None]:
        outer = self.flow.branch
        if not is_taken:
            self.flow.branch = self.flow.add("other").step + 1
        yield
        self.flow.branch = outer

    def statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return(value):
                self.results.append(self.value(value) if value else known(None))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.value(value))
            case ast.AugAssign(ast.Name() as target, operator, value):
                old, given = self.value(target), self.value(value)
                # `a += b` needs b at once, but can make do without the memory of a.
                operands = [old, self.flow.add("other", [given], [given])]
                kind = "other" if old.kind == "tuple" else _OPERATORS.get(type(operator), "other")
                self.assign(target, self.flow.add(kind, operands, [old], [old]))
            case ast.Expr(value):
                self.flow.add("other", [self.value(value)])
            case ast.Break() | ast.Continue():
                self.flow.add("other", self.variables.values())
            case ast.If(test, body, other):
                self.flow.add("other", [self.value(test)])
                return self.alternatives(holds_now(test, self.variables), body, other)
            case ast.FunctionDef(name):
                self.variables[name] = self.flow.add("other")
            case ast.For(target, ast.Name() | ast.Attribute() as source, [ast.Assign()], []) if (
                items := self.modules_in(source)
            ):
                for item in items:
                    self.assign(target, item)
                    self.block(node.body)
            case _:
                self.opaque(node)
        return not isinstance(node, ast.Return | ast.Raise)

    def alternatives(self, holds: bool | None, *blocks: list[ast.stmt]) -> bool:
        before, ends = self.variables, []
        for block, is_taken in zip(blocks, (holds, holds is False), strict=True):
            self.variables = dict(before)
            with self.branch(is_taken):
                if self.block(block):
                    ends.append(self.variables)
        names = dict.fromkeys(name for end in ends for name in end)
        self.variables = {
            name: self.flow.either([end[name] for end in ends if name in end]) for name in names
        }
        return bool(ends)

    def modules_in(self, node: ast.expr) -> list[Value]:
        held = self.value(node)
        is_list = type(held.thing) in (nn.Sequential, nn.ModuleList) and held.kind == "known"
        if not is_list or len(held.thing) > _LONGEST_UNROLLED:
            return []
        return [attribute(held, name) for name in held.thing._modules]

    def opaque(self, node: ast.AST) -> Value:
        """A loop, a `with` and the like: what lies in it is read, but nothing is followed across
        its edges."""
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.stmt | ast.ExceptHandler):
                self.unread(child)
        edge = self.forget(node)
        for part in ast.walk(node) if isinstance(node, ast.Try) else [node]:
            if part is node or isinstance(part, ast.ExceptHandler):
                for name in ("body", "orelse", "finalbody"):
                    count = len(self.results)
                    with self.branch():
                        self.block(getattr(part, name, []))
                    self.results[count:] = [self.flow.unknown([r]) for r in self.results[count:]]
                    edge = self.forget(node)
        if any(isinstance(inner, ast.Return) for inner in ast.walk(node)):
            self.results.append(edge)
        return edge

    def unread(self, node: ast.AST) -> Value:
        """The code may call any module that it names."""
        chains = [inner for inner in ast.walk(node) if isinstance(inner, ast.Attribute)]
        longest = [chain for chain in chains if all(other.value is not chain for other in chains)]
        plain = [
            chain for chain in longest if not any(isinstance(n, ast.Call) for n in ast.walk(chain))
        ]
        self.flow.add("other", map(self.value, plain))
        return self.forget(node)

    def forget(self, node: ast.AST) -> Value:
        used = names_in(node) & self.variables.keys()
        edge = self.flow.unknown(self.variables[name] for name in used)
        for name in names_in(node, ast.Store):
            self.variables[name] = self.flow.add("other", views=[edge])
        return edge

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
            case ast.Starred(inner):
                self.assign(inner, value)
            case ast.Tuple(targets) | ast.List(targets):
                items = value.operands
                has_star = any(isinstance(each, ast.Starred) for each in targets)
                if value.kind != "tuple" or len(items) != len(targets) or has_star:
                    items = [self.flow.add("other", [value], [value]) for _ in targets]
                for each, item in zip(targets, items, strict=True):
                    self.assign(each, item)
            case _:
                self.flow.unknown([value, self.forget(target)])

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(name):
                return self.variables.get(name) or known(
                    self.globals.get(name, vars(builtins).get(name, MISSING))
                )
            case _ if (constant := literal(node)) is not MISSING:
                return known(constant)
            case ast.Attribute(owner, name):
                if (held := self.value(owner)).kind == "known":
                    return attribute(held, name)
                return self.flow.add("other", [held], [] if name in _FACTS else [held])
            case ast.Subscript(owner, index):
                return self.item(self.value(owner), self.value(index))
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return Value("tuple", [self.value(item) for item in items])
            case ast.BinOp(left, operator, right):
                operands = [self.value(left), self.value(right)]
                if tuples := [operand for operand in operands if operand.kind == "tuple"]:
                    return self.flow.add("other", operands, tuples)
                return self.flow.add(_OPERATORS.get(type(operator), "other"), operands)
            case ast.Call():
                return self.call(node)
            case (
                ast.ListComp()
                | ast.SetComp()
                | ast.DictComp()
                | ast.GeneratorExp()
                | ast.NamedExpr()
            ):
                return self.unread(node)
            case ast.Lambda():
                return self.flow.add("other")
            case ast.Compare(left, _, others):
                sides = [self.value(side) for side in (left, *others)]
                return self.flow.add("other", [side for side in sides if side.kind != "known"])
        parts, holds = [], isinstance(node, ast.IfExp) and holds_now(node.test, self.variables)
        is_lazy = isinstance(node, ast.IfExp | ast.BoolOp)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                with self.branch(not is_lazy or (holds and child is getattr(node, "body", None))):
                    parts.append(self.value(child))
        return self.flow.add("other", parts, parts)

    def item(self, held: Value, index: Value) -> Value:
        at = index.thing if index.kind == "known" and type(index.thing) is int else None
        if (
            held.kind == "tuple"
            and at is not None
            and -len(held.operands) <= at < len(held.operands)
        ):
            return held.operands[at]
        if held.kind == "known" and type(held.thing) is nn.ModuleList and at is not None:
            return attribute(held, str(at + len(held.thing) * (at < 0)))
        return self.flow.add("other", [held, index], [held])
