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
from nibblemm.torch._joint import Joint, Part, make_part, own_columns
from nibblemm.torch._layout import PLAIN, Layout
from nibblemm.torch._storage import Storage
from nibblemm.torch._tracing import is_exporting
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

    @property
    def _memory(self) -> Tensor:
        return self._storage.memory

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
            return op(storage.memory, *args, **kwargs)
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
        if storage is not self._storage:
            self._storage.separate()
        self.rebind(storage)

    def rebind(self, storage: Storage) -> None:
        """Leaves the old storage to the views that were taken of it."""
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.data.__set__(self, tensor_of(storage))  # type: ignore[attr-defined]
        self._storage, self._source = storage, None
        self._written()

    def share_memory_(self) -> "WeightTensor":
        self._memory.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._memory.is_shared()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        storage = self._storage
        if isinstance(storage, Part) and id(storage.joint.owner()) in memo:
            return _restore(storage.copied(memo, Tensor.clone, self.dtype), *self._standing())
        return _restore(storage.moved(self.device, self.dtype), *self._standing())

    def __reduce_ex__(self, protocol: Any) -> Any:
        fmt, values = self._storage.format, self._storage.values
        held = wrap(fmt, values) if fmt else values
        layout = () if self._storage.layout == PLAIN else self._storage.layout
        return restore_tensor, (held, self.dtype, *self._standing(), *layout)

    def _standing(self) -> tuple[bool, bool]:
        return isinstance(self, nn.Parameter), self.requires_grad

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        storage = self._storage
        facts = storage.format and storage.format.key, storage.dtype, *storage.layout
        if not isinstance(storage, Part):
            return ["_packed"], facts
        if is_exporting():  # a saved program holds each weight apart
            raise RuntimeError("a model with joined layers cannot be exported: call unfuse first")
        return ["_memory"], (storage.joint.format.key, storage.start, *facts)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], facts: Any, *_: Any) -> "WeightTensor":
        if "_memory" in inner:
            whole, start, key, dtype, *_ = facts
            joint = Joint(parse_key(whole), inner["_memory"])
            return tensor_of(make_part(Storage(parse_key(key), joint.values, dtype), joint, start))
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


def _converted_storage(old: Storage, fn: Callable[[Tensor], Tensor]) -> Storage:
    target = fn(old.memory.new_empty(0, dtype=old.dtype))
    no_values = old.memory.new_empty(0)
    probe = fn(no_values)
    casts_bytes = old.format and probe.dtype != torch.uint8  # type()

    def convert(values: Tensor) -> Tensor:
        moved = values.to(target.device) if casts_bytes else fn(values)
        return values.clone() if moved is values and target.dtype != old.dtype else moved

    if isinstance(old, Part) and (probe is not no_values or target.dtype != old.dtype):
        if old.joint.move is not None:
            return old.copied(old.joint.move, convert, target.dtype)
        old.separate()
    values = convert(old.memory)
    return old if values is old.memory else replace(old, values=values, dtype=target.dtype)


def converted(weight: WeightTensor, fn: Callable[[Tensor], Tensor]) -> Any:
    """What a function of `Module._apply` makes of a weight: the same object, where it can be."""
    old = weight._storage
    with torch.no_grad():
        storage = _converted_storage(old, fn)
        grad = None if weight.grad is None else fn(weight.grad)
    if storage is old:
        return weight
    if storage.memory.is_meta == old.memory.is_meta:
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


def _product_of_part(x: Tensor, part: Part, bias: Tensor | None, flags: int) -> Tensor:
    """The whole joint's product takes less time than cutting these rows out of it."""
    joint, n = part.joint, part.format.n
    if bias is not None:
        bias = nn.functional.pad(bias, (part.start, joint.format.n - part.start - n))
    y = dispatch.linear(Product(joint.format, joint.values, x, {"bias": bias}, 0, None, flags))
    return own_columns(y, part.start, n)


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, config: str | None = None, flags: int = 0
) -> Tensor:
    """x @ weight.T + bias, in the dtype of `x`, or autocast's. The weight may be dense."""
    if _is_any_autocast_enabled():
        x = autocast(x)
    if runs_packed(weight):
        storage = weight._storage  # type: ignore[attr-defined]
        if type(storage) is Part and config is None and not x.is_nested:
            return _product_of_part(x, storage, bias, flags)
        operands = {} if bias is None else {"bias": bias}
        return dispatch.linear(
            Product(storage.format, storage.values, x, operands, 0, config, flags)
        )
    with torch._C.DisableTorchFunctionSubclass():
        bias = None if bias is None else bias.to(x.dtype)
        return nn.functional.linear(x, weight.to(x.dtype), bias)


torch.serialization.add_safe_globals([restore_tensor, from_plain])
