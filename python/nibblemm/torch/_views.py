"""Tensors that hold no values of their own, but read and write those of a `Storage`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from nibblemm.torch._storage import Storage

aten = torch.ops.aten

_ASSIGNS_DATA = aten._has_compatible_shallow_copy_type.default
_NO_ADDRESS = 1 << 62 | 1
"""Bits that put an address outside all memory, and off every alignment."""


class View(Tensor):
    """A part of a layer's weight, or all of it. Each op that it meets dequantizes the weight."""

    _storage: Storage
    _source: "View | None" = None
    """What it is a view of."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def _of(cls, storage: Storage, like: Tensor) -> Any:
        """`like` gives the dtype, shape and strides."""
        view = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=storage.memory.device,
        )
        torch._C._set_throw_on_mutable_data_ptr(view)  # or C++ would follow a null pointer
        view._storage = storage
        return view

    def _within(self, matrix: Tensor) -> Tensor:
        """This view's part of a contiguous tensor that stands for the whole weight."""
        flat = matrix.view(-1).view(self.dtype)
        offset = flat.storage_offset() + self.storage_offset()
        return flat.as_strided(self.shape, self.stride(), offset)

    def _read(self) -> Tensor:
        return self._within(self._storage.read())

    def _written(self) -> None:
        """Called after each write, on the view that took it and on all that it is a view of."""

    def _special(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of an op on this tensor that need not read it, or NotImplemented."""
        if not op.is_view or self._storage.is_traced:
            return NotImplemented

        def view(like: Tensor) -> View:
            made = View._of(self._storage, like)
            made._source = self
            return made

        storage = self._storage
        whole = torch.empty(storage.shape, dtype=storage.dtype, device="meta")
        with torch.inference_mode(self.is_inference()):
            return pytree.tree_map_only(Tensor, view, op(self._within(whole), *args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is _ASSIGNS_DATA:
            return _lend_values(*args)
        # Only inference mode lets composite ops, such as `to` and `reshape`, come this far.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(args[0], View):
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"{op} would change the shape or memory of a quantized weight")
            if (result := args[0]._special(op, *args[1:], **kwargs)) is not NotImplemented:
                return result
        return _on_dense_values(op, args, kwargs)

    def data_ptr(self) -> int:
        """A quantized weight's tells it from other tensors, as accelerate needs, but must not lead
        foreign code to read codes as floats."""
        storage = self._storage
        if storage.format is None or self.is_meta:
            return self._read().data_ptr()
        offset = int(self.storage_offset()) * self.itemsize + 2 * storage.start
        return storage.memory.data_ptr() + offset | _NO_ADDRESS

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False  # a write to the copy would vanish
        return array

    def __dlpack__(self, **_: Any) -> Any:  # type: ignore[override]
        raise BufferError("a quantized weight has no memory of values to share: clone() it first")

    def tolist(self) -> Any:
        return self._read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._read().clone()


def _targets(op: Any, args: Any, kwargs: Any) -> list[View]:
    """The views that an op writes to."""
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, View)]


def _on_dense_values(op: Any, args: Any, kwargs: Any) -> Any:
    matrices: dict[Storage, Tensor] = {}
    views: dict[int, View] = {}

    def read(view: View) -> Tensor:
        if view._storage not in matrices:
            matrices[view._storage] = view._storage.read()
        dense = view._within(matrices[view._storage])
        views[id(dense)] = view
        return dense

    targets = _targets(op, args, kwargs)
    if any(view._storage.is_traced and view._storage.format for view in targets):
        raise RuntimeError("compiled code cannot write to a quantized weight")
    dense_args, dense_kwargs = pytree.tree_map_only(View, read, (args, kwargs))
    result = op(*dense_args, **dense_kwargs)
    if not targets:
        return result
    for storage in dict.fromkeys(view._storage for view in targets):
        if storage.format and not storage.memory.is_meta:
            storage.take(storage.rewritten(matrices[storage]))
    for target in targets:
        view: View | None = target
        while view is not None:
            view._written()
            view = view._source
    return pytree.tree_map_only(Tensor, lambda tensor: views.get(id(tensor), tensor), result)


def _lend_values(receiver: Tensor, given: Tensor) -> bool:
    """torch asks this before `receiver.data = given`, and then copies the pointer to the values.
    A view's is null, which would crash the receiver's next op, so it first gets real ones."""
    if isinstance(given, View) and not isinstance(receiver, View) and not given.is_meta:
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.data.__set__(given, given._within(given._storage.read()))  # type: ignore[attr-defined]
    return _ASSIGNS_DATA.decompose(receiver, given)


_library = torch.library.Library("aten", "IMPL")
for _key in ("AutogradCPU", "AutogradCUDA"):
    _library.impl(_ASSIGNS_DATA, _lend_values, _key)
