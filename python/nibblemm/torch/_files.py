"""A whole model in one file."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from nibblemm._container import FilePath
from nibblemm._dtypes import dtype_id
from nibblemm._files import blaming, read_file, write_file
from nibblemm._places import torch_place
from nibblemm._torch.places import FLOAT_DTYPES, TORCH_DTYPES
from nibblemm._weight import wrap
from nibblemm.torch import _layers
from nibblemm.torch._dense import holder_of, layout_of, place_of, quantized_shape
from nibblemm.torch._holder import holds_quantized
from nibblemm.torch._linear import Linear
from nibblemm.torch._offload import check_in_memory
from nibblemm.torch._parameter import format_of, parameter_of
from nibblemm.torch._replace import put_weight
from nibblemm.torch._scaled_activation import find_activation, scale_activation
from nibblemm.torch._state import WholeWeights

_TIE, _DTYPE = ".tied_to", ".dtype"


def _state(model: nn.Module) -> dict[str, Any]:
    return model.state_dict(destination=WholeWeights(), keep_vars=True)


def _usual_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """That of a file's quantized weights, as tensors, where it notes no other."""
    floats = [
        (t.numel(), t.itemsize, str(t.dtype), t.dtype) for t in tensors if t.dtype in FLOAT_DTYPES
    ]
    return max(floats)[-1] if floats else torch.float32


def save_model(model: nn.Module, path: FilePath) -> None:
    """Writes all of a model's state to a safetensors file, replacing `path` whole or not at all.

    Tied weights are written once. `nibblemm.load` reads the quantized ones by their usual names.
    """
    check_in_memory(model)
    weights: dict[str, Any] = {}
    others: dict[str, Tensor] = {}
    notes: dict[str, str] = {}
    first_names: dict[Hashable, str] = {}
    for name, value in _state(model).items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, which safetensors cannot hold")
        if (first := first_names.setdefault(_layers.identity(value), name)) != name:
            notes[name + _TIE] = first
        elif format_of(value):
            _shape_at(model, name)
            weights[name] = value
        else:
            others[name] = value
    usual = _usual_dtype(others.values())
    for name, weight in weights.items():
        if weight.dtype != usual and weight.dtype in FLOAT_DTYPES:
            notes[name + _DTYPE] = str(weight.dtype).removeprefix("torch.")
    # A stack goes in no layout. A joined weight's bytes are a copy, so they wait for their turn.
    stacked = {n: wrap(w._format, w._packed) if w.ndim == 3 else w for n, w in weights.items()}
    write_file(path, stacked, others, notes)


def _shape_at(model: nn.Module, name: str) -> tuple[int, ...]:
    """That of a quantized entry, which must have a place in the model."""
    if (shape := quantized_shape(model, name)) is None:
        raise ValueError(f"{name} is quantized, but is not the weight of a layer in the model")
    return shape


def _read_state(path: FilePath, device: Any) -> dict[str, Any]:
    """Tied entries are one object, so that assigning them ties the model's parameters again."""
    weights, others = read_file(path, torch_place(device))
    with safe_open(path, "pt") as file, blaming(path):
        state, notes = {name: file.get_tensor(name) for name in others}, file.metadata()
        usual = _usual_dtype(state.values())
        for name, weight in weights.items():
            dtype = dtype_id(name + _DTYPE, notes.get(name + _DTYPE, usual))
            state[name] = parameter_of(weight, TORCH_DTYPES[dtype])
        for key, first in notes.items():
            if key.endswith(_TIE) and first in state:
                state[key.removesuffix(_TIE)] = state[first]
    return state


def _check_entry(model: nn.Module, name: str, current: Any, stored: Any) -> None:
    shape, own, found = current.shape, format_of(current), format_of(stored)
    layer: Any = _owner(model, name)
    if own and found and own.scheme != found.scheme:
        raise ValueError(f"{name} is {found.scheme} in the file, but {own.scheme} in the model")
    if found:
        shape = _shape_at(model, name)
        if layer is model and name == "weight" and not isinstance(layer, Linear):
            raise ValueError("it holds a quantized layer, which cannot replace the model itself")
    elif own and getattr(layer, "replaces_conv1d", False):
        shape = shape[::-1]
    if tuple(stored.shape) != tuple(shape):
        raise ValueError(f"{name} is {tuple(stored.shape)} in the file, but must be {tuple(shape)}")


def _owner(model: nn.Module, name: str) -> Any:
    """None for an entry that a hook has named."""
    return holder_of(model, name)[0]


def _check_shards(model: nn.Module, current: dict[str, Any], stored: dict[str, Any]) -> None:
    """Takes out of both the entries that say which rank's part a layer is."""
    for name in [name for name in current if name.rpartition(".")[2] == "shard"]:
        if check_part := getattr(_owner(model, name), "check_part", None):
            del current[name]
            if name in stored:
                with blaming(name):
                    check_part(stored.pop(name))


def _check_fit(model: nn.Module, current: dict[str, Any], stored: dict[str, Any]) -> None:
    _check_shards(model, current, stored)
    if missing := current.keys() - stored.keys():
        raise ValueError(f"the file lacks {min(missing)}; in all, {len(missing)} entries")
    if unknown := stored.keys() - current.keys():
        raise ValueError(f"the model has no {min(unknown)}; in all, {len(unknown)} entries")
    for name in current:
        _check_entry(model, name, current[name], stored[name])
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in stored:
            raise ValueError(
                f"the buffer {name} is on the meta device, and no state_dict holds it: build the "
                "model under accelerate.init_empty_weights(), which leaves buffers real"
            )


def _to_assign(current: dict[str, Any], stored: dict[str, Any], device: Any) -> dict[str, Any]:
    made: dict[int, Tensor] = {}
    for name, value in stored.items():
        if not format_of(value) and id(value) not in made:
            tensor = value.to(device, copy=True)  # off the file's mapping
            is_parameter = isinstance(current[name], nn.Parameter)
            made[id(value)] = nn.Parameter(tensor, False) if is_parameter else tensor
    return {name: made.get(id(value), value) for name, value in stored.items()}


def _replace_layers(model: nn.Module, stored: dict[str, Any], keeps_places: bool) -> None:
    """Those that are dense in the model, and quantized in the file."""
    for key, value in stored.items():
        if not format_of(value):
            continue
        layer, name = holder_of(model, key)
        if (layout := layout_of(layer, name)) != value._storage.layout:
            value.rebind(replace(value._storage, layout=layout))
        if not holds_quantized(layer, name):
            if keeps_places:
                dense = getattr(layer, name)
                value.rebind(value._storage.moved(dense.device, dense.dtype))
            put_weight(model, place_of(key), value)


def _activations_to_scale(model: nn.Module, stored: dict[str, Any]) -> list[str]:
    owners = (key.removesuffix(".scales") for key in stored if key.endswith(".scales"))
    return [name for name in owners if find_activation(model, name) == name]


def load_model(model: nn.Module, path: FilePath, device: Any = None) -> nn.Module:
    """Loads what `save_model` wrote into a model of the same architecture, and returns the model.

    Dense layers are replaced where the file has quantized ones. The model keeps its dtypes and
    devices, unless it was built on the meta device: it then takes the file's dtypes, on the CPU.
    With `device`, it ends there. A file that does not fit changes nothing.
    """
    current = _state(model)
    devices = [value.device for value in current.values() if hasattr(value, "device")]
    is_hollow = torch.device("meta") in devices
    stored = _read_state(path, device or ("cpu" if is_hollow or not devices else devices[0]))
    activations = _activations_to_scale(model, stored)
    current |= {f"{name}.scales": stored[f"{name}.scales"] for name in activations}
    with blaming(path):
        _check_fit(model, current, stored)
    for name in activations:
        beside = next(_owner(model, name).parameters(), current[f"{name}.scales"])
        scale_activation(
            model, name, torch.empty_like(current[f"{name}.scales"]).to(beside.device, beside.dtype)
        )
    _replace_layers(model, stored, keeps_places=not is_hollow)
    if is_hollow:
        stored = _to_assign(current, stored, device or "cpu")
    model.load_state_dict(stored, assign=is_hollow)
    return model if device is None else model.to(device)
