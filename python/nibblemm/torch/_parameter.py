"""A layer's weight: a floating-point tensor that is also a `Weight`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _any_requires_grad, _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from nibblemm._format import Format, parse_key
from nibblemm._product import Product
from nibblemm._torch import dispatch
from nibblemm._weight import Weight, from_plain, wrap
from nibblemm.torch._layout import PLAIN, Layout
from nibblemm.torch._storage import Storage
from nibblemm.torch._views import View, aten


class WeightTensor(View):
    """A view of a whole storage. It is a `QuantizedTensor` until a write makes it dense."""

    _is_hf_initialized = True  # transformers leaves it alone

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate moves a parameter by calling its class on the moved tensor."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def _packed(self) -> Tensor:
        return self._storage.values

    def _within(self, matrix: Tensor) -> Tensor:
        return matrix

    def _written(self) -> None:
        self.__class__ = QuantizedTensor if self._storage.format else WeightTensor

    def _special(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        storage = self._storage
        if op in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(self.is_inference()):
                alias = tensor_of(storage)
            alias._source = self
            return alias
        if op in (aten.is_pinned.default, aten.record_stream.default):
            return op(storage.values, *args, **kwargs)
        if storage.format and _is_move(op, self, kwargs):
            moved = op(storage.values, *args, **_without(kwargs, "dtype", "memory_format"))
            return tensor_of(replace(storage, values=moved))
        if op is aten.copy_.default and _have_one_scheme(self, args[0]):
            storage.take(args[0]._storage)
            return self
        return super()._special(op, *args, **kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, WeightTensor):
            storage = value._storage
        else:
            dense = value._read() if isinstance(value, View) else value.detach()
            storage = self._storage.rewritten(dense)
        self.rebind(storage)

    def rebind(self, storage: Storage) -> None:
        """Leaves the old storage to the views that were taken of it."""
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.data.__set__(self, tensor_of(storage))  # type: ignore[attr-defined]
        self._storage, self._source = storage, None
        self._written()

    def share_memory_(self) -> "WeightTensor":
        self._packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._packed.is_shared()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _restore(self._storage.moved(self.device, self.dtype), *self._standing())

    def __reduce_ex__(self, protocol: Any) -> Any:
        fmt, values = self._storage.format, self._storage.values
        held = wrap(fmt, values) if fmt else values
        layout = () if self._storage.layout == PLAIN else self._storage.layout
        return restore_tensor, (held, self.dtype, *self._standing(), *layout)

    def _standing(self) -> tuple[bool, bool]:
        return isinstance(self, nn.Parameter), self.requires_grad

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        fmt = self._storage.format
        return ["_packed"], (fmt.key if fmt else None, self._storage.dtype, *self._storage.layout)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], facts: Any, *_: Any) -> "WeightTensor":
        key, dtype, *layout = facts
        return tensor_of(Storage(key and parse_key(key), inner["_packed"], dtype, Layout(*layout)))


class QuantizedTensor(WeightTensor, Weight):  # type: ignore[misc]
    """[N, K], or a stack in its model's layout. A read gives the dequantized values, and `F.linear`
    runs the quantized product."""

    nbytes = Weight.nbytes  # type: ignore[assignment]

    def dequantize(self, dtype: Any = "float32") -> Tensor:
        return self._storage.layout.to_model(Weight.dequantize(self, dtype))

    @property
    def _format(self) -> Format:  # type: ignore[override]
        if self._storage.format is None:
            raise ValueError("the weight is no longer quantized: a write has made it dense")
        return self._storage.format

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{Weight.__repr__(self)[:-1]}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Having this method also keeps torch's transformer layers off their dense fast path.
        kwargs = kwargs or {}
        if function is nn.functional.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if isinstance(named["weight"], QuantizedTensor):
                return product(named["input"], named["weight"], named.get("bias"))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _is_move(op: Any, tensor: Tensor, options: dict[str, Any]) -> bool:
    """A cast is not one: code that makes it goes on to compute, and needs exact results."""
    is_cast = options.get("dtype") not in (None, tensor.dtype)
    return op in (aten._to_copy.default, aten._pin_memory.default) and not is_cast


def _have_one_scheme(first: Any, second: Any) -> bool:
    mine, theirs = format_of(first), format_of(second)
    if not (mine and theirs and mine.scheme == theirs.scheme and first.shape == second.shape):
        return False
    return first._storage.layout == second._storage.layout


def format_of(tensor: Any) -> Format | None:
    """None unless `tensor` is a quantized weight."""
    return tensor._storage.format if isinstance(tensor, WeightTensor) else None


def tensor_of(storage: Storage) -> WeightTensor:
    kind = QuantizedTensor if storage.format else WeightTensor
    return kind._of(storage, torch.empty(storage.shape, dtype=storage.dtype, device="meta"))


def storage_of(weight: Weight, dtype: torch.dtype, layout: Layout = PLAIN) -> Storage:
    """It shares the weight's bytes, and may write to them."""
    packed = weight._packed
    values = packed.detach() if isinstance(packed, Tensor) else torch.from_numpy(packed)
    return Storage(weight._format, values, dtype, layout)


def parameter_of(weight: Weight, dtype: torch.dtype, layout: Layout = PLAIN) -> Any:
    """For a weight that nothing else holds, since the parameter takes over its bytes."""
    return _restore(storage_of(weight, dtype, layout), True, False)


def _restore(storage: Storage, is_parameter: bool, requires_grad: bool) -> Any:
    tensor: Any = tensor_of(storage) if storage.format else storage.values.detach()
    if not is_parameter:
        return tensor.requires_grad_(requires_grad)
    return nn.Parameter(tensor, requires_grad)


def restore_tensor(
    held: Weight | Tensor,
    dtype: torch.dtype,
    is_parameter: bool,
    requires_grad: bool,
    *layout: bool,
) -> Tensor:
    """Pickles name this function."""
    storage = storage_of(held, dtype) if isinstance(held, Weight) else Storage(None, held, dtype)
    return _restore(replace(storage, layout=Layout(*layout)), is_parameter, requires_grad)


def converted(weight: WeightTensor, fn: Callable[[Tensor], Tensor]) -> Any:
    """What a function of `Module._apply` makes of a weight: the same object, where it can be."""
    old = weight._storage
    with torch.no_grad():
        target = fn(torch.empty(0, dtype=old.dtype, device=old.values.device))
        casts_bytes = old.format and fn(old.values.new_empty(0)).dtype != torch.uint8  # type()
        values = old.values.to(target.device) if casts_bytes else fn(old.values)
        grad = None if weight.grad is None else fn(weight.grad)
    if values is old.values and target.dtype == old.dtype:
        return weight
    storage = replace(
        old, values=values.clone() if values is old.values else values, dtype=target.dtype
    )
    if values.is_meta == old.values.is_meta:
        weight.rebind(storage)
    else:
        weight = nn.Parameter(tensor_of(storage), weight.requires_grad)  # type: ignore[assignment]
    weight.grad = grad
    return weight


def _requires_grad(weight: Tensor) -> bool:
    if not is_dynamo_compiling():  # faster, but it cannot be traced
        return _any_requires_grad(weight)
    with torch._C.DisableTorchFunctionSubclass():
        return weight.requires_grad


def runs_packed(weight: Tensor) -> bool:
    """Whether a product reads the weight's packed bytes, and not its values."""
    if type(weight) is not QuantizedTensor or weight._storage.format is None:
        return False
    return not (is_grad_enabled() and _requires_grad(weight))


def autocast(x: Tensor) -> Tensor:
    kind = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, config: str | None = None, flags: int = 0
) -> Tensor:
    """x @ weight.T + bias, in the dtype of `x`, or autocast's. The weight may be dense."""
    if _is_any_autocast_enabled():
        x = autocast(x)
    if runs_packed(weight):
        storage = weight._storage  # type: ignore[attr-defined]
        operands = {} if bias is None else {"bias": bias}
        return dispatch.linear(
            Product(storage.format, storage.values, x, operands, 0, config, flags)
        )
    with torch._C.DisableTorchFunctionSubclass():
        bias = None if bias is None else bias.to(x.dtype)
        return nn.functional.linear(x, weight.to(x.dtype), bias)


torch.serialization.add_safe_globals([restore_tensor, from_plain])
