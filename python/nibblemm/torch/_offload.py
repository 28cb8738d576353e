"""Offloading that cannot move a weight as a tensor, because it goes through a state or a file."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm._native import PACKED_VERSION
from nibblemm.torch._dense import layout_of
from nibblemm.torch._parameter import WeightTensor, format_of, storage_of, tensor_of
from nibblemm.torch._state import turned_if_conv1d, weight_from
from nibblemm.torch._storage import Storage


class PackingMap(Mapping[str, Tensor]):
    """An offloaded state of accelerate's, which gives a layer's weight in place of its label."""

    def __init__(self, state: Mapping[str, Tensor], device: Any, layer: Any) -> None:
        self.state, self.device, self.layer = state, device, layer

    def __getitem__(self, name: str) -> Tensor:
        entry = self.state[name]
        if name not in self.layer._weight_names or isinstance(entry, WeightTensor):
            return entry
        if entry.is_floating_point():
            return turned_if_conv1d(self.layer, entry)
        weight = weight_from(self.state, "", self.device, name)
        dtype = getattr(self.layer, name).dtype
        return tensor_of(storage_of(weight, dtype, layout_of(self.layer, name)))

    def __iter__(self) -> Iterator[str]:
        return iter(self.state)

    def __len__(self) -> int:
        return len(self.state)


def offloading_hooks(hook: Any) -> list[Any]:
    """Those in one of accelerate's hooks, which may be a sequence of others, or None."""
    if hasattr(hook, "hooks"):
        return [found for inner in hook.hooks for found in offloading_hooks(inner)]
    return [hook] if getattr(hook, "offload", False) else []


def check_not_on_disk(model: nn.Module) -> None:
    """diffusers leaves uninitialized memory in the parameters that it has offloaded there."""
    for module in model.modules():
        if registry := vars(module).get("_diffusers_hook"):
            hook = registry.get_hook("group_offloading")
            if hook and hook.group.offload_to_disk_path:
                raise ValueError("the model is offloaded to disk: use it before it is offloaded")


def check_in_memory(model: nn.Module) -> None:
    check_not_on_disk(model)
    for name, module in model.named_modules():
        is_offloaded = offloading_hooks(vars(module).get("_hf_hook"))
        if is_offloaded and any(map(format_of, module.parameters(recurse=False))):
            raise ValueError(f"{name} is quantized and offloaded: use the model before that")


def teach_to_pack(hook: Any, layer: Any) -> None:
    for offloader in offloading_hooks(hook):
        state = offloader.weights_map
        # A plain dict is one that the hook made of the parameters themselves.
        if not isinstance(state, PackingMap | dict):
            offloader.weights_map = PackingMap(state, offloader.execution_device, layer)


class _Bytes:
    """Stands for a weight where diffusers writes `data` to a file, and later assigns it back."""

    def __init__(self, weight: WeightTensor) -> None:
        self.weight = weight

    @property
    def data(self) -> Tensor:
        return self.weight._packed

    @data.setter
    def data(self, values: Tensor) -> None:
        fmt = format_of(self.weight)
        if values.data_ptr() % 16:  # a file's tensors are aligned to their elements only
            values = values.clone(memory_format=torch.contiguous_format)
        self.weight.rebind(Storage(fmt, values, self.weight.dtype))


def offload_bytes(initialize: Any, group: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the constructor of diffusers' ModuleGroup."""
    initialize(group, *args, **kwargs)
    tensors = getattr(group, "key_to_tensor", {})
    if not any(isinstance(tensor, WeightTensor) for tensor in tensors.values()):
        return
    group.key_to_tensor = {
        key: _Bytes(tensor) if isinstance(tensor, WeightTensor) else tensor
        for key, tensor in tensors.items()
    }
    group.tensor_to_key = {tensor: key for key, tensor in group.key_to_tensor.items()}
    # diffusers reuses a file that it finds, whose bytes may be of another format.
    formats = [PACKED_VERSION, *(fmt and fmt.key for fmt in map(format_of, tensors.values()))]
    digest = hashlib.sha256(repr(formats).encode()).hexdigest()[:16]
    path = Path(group.safetensors_file_path)
    group.safetensors_file_path = str(path.with_stem(f"{path.stem}-{digest}"))
