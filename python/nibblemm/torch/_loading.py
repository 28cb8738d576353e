"""What the quantizers for transformers and diffusers share: their settings, and the stand-ins
that gather a saved layer's tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm._files import blaming, check_version, version_for
from nibblemm._format import Format, parse_key
from nibblemm.torch import _layers
from nibblemm.torch._choice import choose_layers
from nibblemm.torch._dense import holder_of, is_stack, key_at, layout_of, module_at, quantized_shape
from nibblemm.torch._description import METHOD
from nibblemm.torch._holder import holds_quantized
from nibblemm.torch._parameter import format_of, parameter_of
from nibblemm.torch._replace import put_weight
from nibblemm.torch._routers import let_routers_load
from nibblemm.torch._stacks import quantize_for
from nibblemm.torch._state import differ, state_of, weight_from

_PLAIN_VERSION = version_for([])


class Settings:
    def __init__(
        self,
        scheme: _layers.Schemes | None = None,
        *,
        search: bool = False,
        layers: Mapping[str, list[str]] | None = None,
        scaled_activations: Mapping[str, int] | None = None,
        format_version: int = _PLAIN_VERSION,
        quant_method: str = METHOD,
    ) -> None:
        check_version(format_version)
        if scheme is None and layers is None:
            raise TypeError("NibblemmConfig needs a scheme")
        if scheme is not None:
            _layers.patterns_of(scheme)
        self.quant_method, self.format_version = quant_method, format_version
        self.scheme, self.search, self.layers = scheme, search, layers
        if scaled_activations:  # only then, since the first release refuses the key
            self.scaled_activations = scaled_activations

    def saved_layers(self) -> dict[str, Format]:
        if self.layers is None:
            raise ValueError("the checkpoint's quantization_config lists no layers")
        return {name: parse_key(key) for key, names in self.layers.items() for name in names}


def choose(model: nn.Module, settings: Any, wanted: _layers.Filter) -> dict[str, str]:
    chosen, left = choose_layers(model, settings.scheme, wanted, subclasses=True)
    if not chosen:
        reasons = "; ".join(sorted(set(left.values())))
        raise ValueError(f"no layer of {type(model).__name__} would be quantized: {reasons}")
    let_routers_load(model, left)
    return chosen


def quantize_layer(
    model: nn.Module, place: str, dense: Tensor, scheme: str, search: bool, device: Any = None
) -> None:
    """`dense` is the weight that a loader has read for the layer or the stack."""
    key = key_at(model, place)
    module, name = holder_of(model, key)
    if holds_quantized(module, name):  # inside a module that the model holds under two names
        return
    if dense.shape != (shape := getattr(module, name).shape):
        raise ValueError(f"{key} is {dense.shape}; the model needs {shape}")
    put_weight(model, place, quantize_for(model, place, dense, scheme, search, device))


def _set(model: nn.Module, place: str, value: nn.Module | nn.Parameter) -> None:
    """torch lets no module take a parameter's name."""
    owner, name = holder_of(model, place)
    if name in owner._parameters:
        delattr(owner, name)
    setattr(owner, name, value)


class Arriving(nn.Module):
    """Stands where a quantized layer or stack will, with a parameter for each awaited tensor."""

    def __init__(self, model: nn.Module, name: str, fmt: Format, dtype: torch.dtype | None) -> None:
        super().__init__()
        dense, key = getattr(*holder_of(model, name)), key_at(model, name)
        if (shape := quantized_shape(model, key)) != fmt.shape:
            found = dense if isinstance(dense, nn.Module) else shape
            raise ValueError(f"{name} is {fmt.key!r} in the checkpoint, but {found} in the model")
        hollow = state_of(fmt, torch.empty(0, device="meta"))
        for member, tensor in hollow.items():
            self.register_parameter(member, nn.Parameter(tensor, requires_grad=False))
        self.bias = None if fmt.experts else dense.bias
        self.awaited = {member: tensor.dtype for member, tensor in hollow.items()}
        self.received: dict[str, Tensor] = {}
        # In a tuple, or torch would take the modules for children.
        self.place = model, name, dense, fmt, dtype or getattr(*holder_of(model, key)).dtype

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # transformers' mark tells a loaded tensor from the filler that stands in for a missing one.
        if name in getattr(self, "awaited", ()) and getattr(value, "_is_hf_initialized", False):
            self.receive(name, value)

    def receive(self, member: str, value: Tensor) -> None:
        dtype = self.awaited.pop(member)
        # transformers widens all the tensors of a module that it keeps in fp32.
        is_widened = value.dtype == torch.float32 and torch.equal(value.to(dtype).float(), value)
        self.received[member] = value.to(dtype) if is_widened else value
        if not self.awaited:
            self._finish(*self.place)

    def _finish(self, model: Any, name: str, dense: Any, fmt: Format, dtype: torch.dtype) -> None:
        with blaming(name):
            weight = weight_from(self.received, "")
            if weight._format.key != fmt.key:
                raise ValueError(f"it is {weight._format.key!r}, but the config says {fmt.key!r}")
        if not fmt.experts:
            dense.bias = self.bias
        _set(model, name, dense)
        layout = layout_of(*holder_of(model, key_at(model, name)))
        put_weight(model, name, parameter_of(weight, dtype, layout))


def await_layer(model: nn.Module, name: str, fmt: Format, dtype: torch.dtype | None) -> bool:
    """False if the model has no such place. `dtype` is by default that of the dense weight."""
    module = module_at(model, name)
    if isinstance(module, Arriving):  # inside a module that the model holds under two names
        return True
    if module is None and not is_stack(model, name):
        if fmt.experts and hasattr(*holder_of(model, name)):
            raise ValueError(f"{name} is {fmt.key!r} in the checkpoint, but not of known experts")
        return False
    _set(model, name, Arriving(model, name, fmt, dtype))
    return True


def check_arrived(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Arriving):
            raise ValueError(f"the checkpoint lacks {name}.{min(module.awaited)}")


def _are_equal(first: Any, second: Any) -> bool:
    is_alike = first.dtype == second.dtype and first.device == second.device
    are_quantized = format_of(first) is not None and format_of(second) is not None
    return is_alike and are_quantized and not differ(first._storage, second._storage)


def tie_equal_weights(model: nn.Module, ties: Mapping[str, str]) -> dict[str, str]:
    """A file holds a tied weight under each of its names. Returns those of `ties` that now hold."""
    made = {}
    for key, source in ties.items():
        wanted = getattr(*holder_of(model, source))
        if _are_equal(getattr(*holder_of(model, key)), wanted):
            setattr(*holder_of(model, key), wanted)
            made[key] = source
    return made


def refuse_disk(device_map: Any) -> None:
    if isinstance(device_map, dict) and "disk" in device_map.values():
        raise ValueError("device_map has 'disk': load first, then use accelerate.disk_offload")
