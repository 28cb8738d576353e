"""A whole model in one file."""

from collections.abc import Hashable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from nibblemm._container import FilePath
from nibblemm._files import blaming, read_file, write_file
from nibblemm._places import torch_place
from nibblemm._weight import Weight, wrap
from nibblemm.torch import _layers
from nibblemm.torch._linear import dense_matrix, is_linear
from nibblemm.torch._state import WholeWeights

_TIE = ".tied_to"


def _state(model: nn.Module) -> dict[str, Any]:
    return model.state_dict(destination=WholeWeights(), keep_vars=True)


def save_model(model: nn.Module, path: FilePath) -> None:
    """Writes all of a model's state to a safetensors file, replacing `path` whole or not at all.

    Tied weights are written once. `nibblemm.load` reads the quantized ones by their usual names.
    """
    weights: dict[str, Weight] = {}
    others: dict[str, Tensor] = {}
    ties: dict[str, str] = {}
    first_names: dict[Hashable, str] = {}
    for name, value in _state(model).items():
        if not isinstance(value, Tensor | Weight):
            raise TypeError(f"{name} is a {type(value).__name__}, which safetensors cannot hold")
        tensor = value._packed if isinstance(value, Weight) else value
        if (first := first_names.setdefault(_layers.identity(tensor), name)) != name:
            ties[name + _TIE] = first
        elif isinstance(value, Weight):
            weights[name] = value
        else:
            others[name] = value
    write_file(path, weights, others, ties)


def _read_state(path: FilePath, device: Any) -> dict[str, Any]:
    """Tied entries are one object, so that assigning them ties the model's parameters again."""
    weights, others = read_file(path, torch_place(device))
    state: dict[str, Any] = {
        name: wrap(weight._format, nn.Parameter(weight._packed, requires_grad=False))
        for name, weight in weights.items()
    }
    with safe_open(path, "pt") as file:
        state |= {name: file.get_tensor(name) for name in others}
        for key, first in file.metadata().items():
            if key.endswith(_TIE) and first in state:
                state[key.removesuffix(_TIE)] = state[first]
    return state


def _check_entry(model: nn.Module, name: str, current: Any, stored: Any) -> None:
    shape = current.shape
    if isinstance(current, Weight):
        found = stored.scheme if isinstance(stored, Weight) else "dense"
        if found != current.scheme:
            raise ValueError(f"{name} is {found} in the file, but {current.scheme} in the model")
    elif isinstance(stored, Weight):
        owner, _, member = name.rpartition(".")
        if not (owner and member == "weight" and is_linear(model.get_submodule(owner))):
            raise ValueError(f"{name} is quantized, but is not the weight of a layer in the model")
        shape = dense_matrix(model.get_submodule(owner)).shape
    if tuple(stored.shape) != tuple(shape):
        raise ValueError(f"{name} is {tuple(stored.shape)} in the file, but must be {tuple(shape)}")


def _check_fit(model: nn.Module, current: dict[str, Any], stored: dict[str, Any]) -> None:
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
        if isinstance(value, Tensor) and id(value) not in made:
            tensor = value.to(device, copy=True)  # off the file's mapping
            is_parameter = isinstance(current[name], nn.Parameter)
            made[id(value)] = nn.Parameter(tensor, False) if is_parameter else tensor
    return {name: made.get(id(value), value) for name, value in stored.items()}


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
    with blaming(path):
        _check_fit(model, current, stored)
    for name, value in stored.items():
        if isinstance(value, Weight) and not isinstance(current[name], Weight):
            dense = current.pop(name)
            weight = value if is_hollow or device else value.to(dense.device)
            _layers.replace_layer(model, name.removesuffix(".weight"), weight)
    if is_hollow:
        stored = _to_assign(current, stored, device or "cpu")
    model.load_state_dict(stored, assign=is_hollow)
    if any(isinstance(value, Weight) for value in stored.values()):
        _layers.note_quantized(model)
    return model if device is None else model.to(device)
