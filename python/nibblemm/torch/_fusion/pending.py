"""A product that waits for the step after it, so that one kernel can do both.

A layer gives one only where `fuse` has read that this step comes next. What is computed depends on
what really comes: any other use gets the plain product.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from nibblemm._gate import ACTIVATIONS as FLAGS
from nibblemm._gate import GATED
from nibblemm.torch._fusion.products import Call, needs_gradient, version_of
from nibblemm.torch._joint import Part

ACTIVATIONS = {
    functional.silu: "silu",
    functional.relu: "relu",
    torch.relu: "relu",
    functional.gelu: "gelu",
}
_KEYWORDS = {
    functional.silu: ("inplace",),
    functional.relu: ("inplace",),
    functional.dropout: ("p", "training", "inplace"),
}


class Pending:
    def __init__(self, call: Call, is_gated: bool, half: int | None = None) -> None:
        self.call, self.is_gated, self.half = call, is_gated, half
        self.version = version_of(call.x)
        self.activation: Any = None
        """A function, and its keywords."""
        self.result: Tensor | None = None

    def _checked(self) -> Call:
        if version_of(self.call.x) != self.version:
            raise RuntimeError("the model wrote to a fused layer's input too early: call unfuse")
        return self.call

    def tensor(self) -> Tensor:
        if self.result is None:
            call = self._checked()
            y = call.layer._multiply(call.x, call.bias)
            y = y if self.half is None else y.chunk(2, -1)[self.half]
            if self.activation is not None:
                function, options = self.activation
                y = function(y, **options)
            self.result = y
        return self.result

    @property
    def _is_plain(self) -> bool:
        return self.result is None and self.activation is None

    @property
    def _is_whole(self) -> bool:
        return self._is_plain and self.half is None and type(self.call.storage) is not Part

    def _activated(self, function: Any, options: dict[str, Any]) -> Any:
        if self._is_plain and self.is_gated:
            gate = Pending(self._checked(), True, self.half)
            gate.activation = function, options
            return gate
        if self._is_whole:
            return self._checked().alone(_flag(function, options))
        return function(self.tensor(), **options)

    def _gates(self, up: Any) -> Tensor | None:
        if type(up) is not Pending or not up._is_plain or self.result is not None:
            return None
        if self.activation is None or up.call.given is not self.call.given:
            return None
        call, flags = self._checked(), _flag(*self.activation) | GATED
        layers = [call.layer, up.call.layer]
        if (self.half, up.half) == (0, 1) and up.call is call:
            return call.alone(flags)
        is_pair = (self.half, up.half) == (None, None) and call.x.dtype == up.call.x.dtype
        if is_pair and layers[0].out_features == layers[1].out_features and call.fill_joint(layers):
            return call.joined(layers, flags)
        return None

    def __mul__(self, other: Any) -> Any:
        y = self._gates(other)
        if y is None and type(other) is Pending:
            y = other._gates(self)
        return self.tensor() * _real(other) if y is None else y

    def __imul__(self, other: Any) -> Any:
        return self.tensor().mul_(_real(other))

    def _plus(self, residual: Any) -> Tensor | None:
        x = self.call.x
        if (
            self._is_whole
            and type(residual) is Tensor
            and not residual.is_nested
            and (residual.dtype, residual.device) == (x.dtype, x.device)
            and residual.shape == (*x.shape[:-1], self.call.storage.format.n)
            and residual.is_contiguous()  # or the sum would have its strides
            and not needs_gradient(residual)
        ):
            return self._checked().alone(0, residual)
        return None

    def __add__(self, other: Any) -> Any:
        y = self._plus(_real(other))
        return self.tensor() + _real(other) if y is None else y

    def __iadd__(self, other: Any) -> Any:
        y = self._plus(_real(other))
        return self.tensor().add_(_real(other)) if y is None else y

    __rmul__, __radd__ = __mul__, __add__

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        if self._is_whole and (chunks, dim) == (2, -1) and self.call.storage.format.n % 2 == 0:
            return Pending(self._checked(), True, 0), Pending(self.call, True, 1)
        return self.tensor().chunk(chunks, dim)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function in _KEYWORDS:
            options = dict(zip(_KEYWORDS[function], args[1:], strict=False)) | options
            args = args[:1]
        if len(args) == 1 and type(args[0]) is Pending and function in ACTIVATIONS:
            if options.get("approximate", "none") in ("none", "tanh") and "out" not in options:
                return args[0]._activated(function, options)
        elif function is functional.dropout and len(args) == 1:
            if not options.get("training", True) or options.get("p") == 0:
                return args[0]
        elif len(args) == 2 and not options and function in _OPERATORS:
            first, second = args if type(args[0]) is Pending else args[::-1]
            return _OPERATORS[function](first, second)
        args, options = tree_map_only(Pending, Pending.tensor, (args, options))
        return function(*args, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)


# torch.compile sends the operators to `__torch_function__`, whichever side the tensor is on.
_OPERATORS = {
    **dict.fromkeys((Tensor.add, Tensor.__add__, Tensor.__radd__), Pending.__add__),
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__), Pending.__mul__),
}


def _real(value: Any) -> Any:
    return value.tensor() if type(value) is Pending else value


def _flag(function: Any, options: dict[str, Any]) -> int:
    is_tanh = options.get("approximate") == "tanh"
    return FLAGS["gelu_tanh" if is_tanh else ACTIVATIONS[function]]
