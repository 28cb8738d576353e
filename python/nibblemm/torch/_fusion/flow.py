"""The data flow of a module's forward: each value, what it is made of, and who uses it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

Path = tuple[str, ...]
"""The names that lead from the module that is read to something in it."""


@dataclass(eq=False, repr=False)
class Value:
    kind: str
    """ "known" before any call; a "tuple"; the result of a quantized layer, "product", or "half" of
    one; of an "activation", a "dropout", a "norm", a "cast", "+" or "*"; or "other"."""
    operands: list["Value"] = field(default_factory=list)
    thing: Any = None
    """A known object, a product's layer, or which half."""
    path: Path | None = None
    is_entered: bool = False
    """Of a known object: its own code was read."""
    step: int = 0
    branch: int = 0
    """The same for values that are computed together, as the module is set up now."""
    users: list["Value"] = field(default_factory=list)
    memory: frozenset["Value"] = frozenset()
    """The values that it may be a view of."""

    @property
    def only_user(self) -> "Value | None":
        """Dropout does not count, since it does nothing in inference."""
        if len(self.users) != 1:
            return None
        return self.users[0].only_user if self.users[0].kind == "dropout" else self.users[0]

    @property
    def origin(self) -> "Value":
        return self.operands[0].origin if self.kind == "dropout" else self


OUTSIDE = Value("other")
"""The memory of all that a forward did not make: its arguments, attributes and globals."""
_INERT = int | float | str | type | FunctionType | BuiltinFunctionType | ModuleType | torch.dtype


def known(thing: Any, path: Path | None = None) -> Value:
    is_inert = isinstance(thing, _INERT) or (thing is None and path is None)
    return Value("known", thing=thing, path=path, memory=frozenset([] if is_inert else [OUTSIDE]))


def _flat(values: Iterable[Value]) -> list[Value]:
    return [
        leaf
        for value in values
        for leaf in (_flat(value.operands) if value.kind == "tuple" else [value])
    ]


def _memory_of(values: Iterable[Value]) -> frozenset[Value]:
    return frozenset().union(*(value.memory for value in _flat(values)))


def _linked(memory: frozenset[Value], groups: list[frozenset[Value]]) -> frozenset[Value]:
    """With all that a chain of the groups leads to."""
    while (wider := memory.union(*(group for group in groups if group & memory))) != memory:
        memory = wider
    return memory


class Flow:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.branch = 0
        self.followed: dict[Path, Any] = {}
        """The modules and other objects whose code it went by, each after its parent."""
        self.escaped: set[Path] = set()
        """The modules that code which was not read may call."""
        self._writes: list[tuple[int, frozenset[Value]]] = []

    def add(
        self,
        kind: str,
        operands: Iterable[Value] = (),
        views: Iterable[Value] = (),
        writes: Iterable[Value] = (),
    ) -> Value:
        """A value that may share the memory of `views`, and whose code may write to `writes`."""
        value = Value(kind, _flat(operands), step=len(self.values), branch=self.branch)
        value.memory = _memory_of(views) | {value}
        for operand in value.operands:
            operand.users.append(value)
            if operand.kind == "known" and operand.path and not operand.is_entered:
                is_method = isinstance(operand.thing, MethodType)
                self.escaped.add(operand.path[:-1] if is_method else operand.path)
        if written := _memory_of(writes):
            self._writes.append((value.step, written))
        self.values.append(value)
        return value

    def unknown(self, operands: Iterable[Value]) -> Value:
        """The result of code that may do anything with its operands."""
        listed = list(operands)
        return self.add("other", listed, listed, listed)

    def either(self, values: list[Value]) -> Value:
        """What one of several branches gives."""
        first = values[0]
        if all(value is first for value in values):
            return first
        if all(v.kind == "tuple" and len(v.operands) == len(first.operands) for v in values):
            columns = zip(*(value.operands for value in values), strict=True)
            return Value("tuple", [self.either(list(column)) for column in columns])
        return self.add("other", values, values)

    def keeps(self, x: Value, first: Value, last: Value) -> bool:
        """Whether nothing writes to `x` between two steps. Code that may write to several values
        may also store one in another, so from then on they count as one memory."""
        earlier = [written for step, written in self._writes if step <= first.step]
        aliases = _linked(x.memory, earlier)
        return not any(
            first.step < step < last.step and written & aliases for step, written in self._writes
        )
