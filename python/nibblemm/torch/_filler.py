"""Filling a hollow model of transformers' from another tool's checkpoint, a layer at a time."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nibblemm._files import blaming
from nibblemm._weight import Weight
from nibblemm.checkpoints._config import is_of_the_cache
from nibblemm.torch import _completion, _layers
from nibblemm.torch._checkpoint import Checkpoint
from nibblemm.torch._choice import dense_partner
from nibblemm.torch._completion import matches
from nibblemm.torch._dense import holder_of, is_stack, key_at, place_of
from nibblemm.torch._replace import put_weight
from nibblemm.torch._saved_layers import LayerReader, Layers, layers_among, stacks_among
from nibblemm.torch._saved_names import SavedNames
from nibblemm.torch._scaled_activation import find_activation, scale_activation

# Older releases of transformers saved these buffers, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$")


class Filler:
    def __init__(self, model: Any, checkpoint: Checkpoint, device: Any, dtype: torch.dtype) -> None:
        self.model, self.checkpoint, self.device, self.dtype = model, checkpoint, device, dtype
        self.state = model.state_dict(keep_vars=True)
        self.names = SavedNames(model, self.state)
        self.in_fp32 = {*(model._keep_in_fp32_modules_strict or ())}
        if dtype == torch.float16:
            self.in_fp32 |= {*(model._keep_in_fp32_modules or ())}
        saved_as = model.config.architectures
        self.is_other_class = bool(saved_as) and type(model).__name__ not in saved_as
        self.quantized: set[str] = set()
        self.loaded: set[str] = set()
        self.unused: list[str] = []

    def fill(self, saved_names: list[str], layout: Any, config: Mapping[str, Any]) -> None:
        wanted = (s for s in saved_names if not is_of_the_cache(s) or self._are_parameters([s]))
        keys = {saved: self.names.key_of(saved) for saved in self.names.in_order(wanted)}
        reader = LayerReader(self.model, self.names, layout, config, self._read)
        if hasattr(layout, "read_stack"):
            self._fill_stacks(keys, reader)
        sources: dict[str, Layers] = defaultdict(dict)
        for saved, members in layers_among(keys, layout.MEMBERS).items():
            if not self._are_parameters([f"{saved}.{m}" for m in members if m != "weight"]):
                sources[self.names.key_of(f"{saved}.weight")][saved] = members
                for member in members:
                    del keys[f"{saved}.{member}"]
        for key, layers in sources.items():
            if key in self.state or not (self._is_ignored(key) or self.is_other_class):
                for made, weight in reader.read(key, layers).items():
                    self._replace(place_of(made), weight)
            elif not self._is_ignored(key):
                self.unused += layers
        for place in sorted(self.quantized):
            if partner := dense_partner(self.model, place):
                raise ValueError(f"{place}: it is quantized, but the experts' {partner} is not")
        converted = dict.fromkeys(filter(self.names.is_converted, keys))
        for key, tensor in self.names.convert(converted, self._read):
            with blaming(key):
                self._assign(key, tensor)
        for saved, key in keys.items():
            if saved not in converted:
                with blaming(saved):
                    self._load_tensor(saved, key)
        self._complete()

    def _fill_stacks(self, keys: dict[str, str], reader: LayerReader) -> None:
        """Those whose experts are saved together. Their tensors leave `keys`."""
        for saved, members in stacks_among(keys, reader.layout.MEMBERS).items():
            if is_stack(self.model, place := self.names.key_of(saved)):
                self._replace(place, reader.read_stack(saved, members))
                for key in members.values():
                    del keys[key]

    def _read(self, saved: str) -> torch.Tensor:
        return self.checkpoint.tensor(saved, self.device)

    def _are_parameters(self, marks: list[str]) -> bool:
        """The model's own, with names such as "weight_scale"."""
        return all(
            self.names.key_of(m) in self.state and not self.names.is_converted(m) for m in marks
        )

    def _is_ignored(self, key: str) -> bool:
        return matches(key, (*_OBSOLETE, *(self.model._keys_to_ignore_on_load_unexpected or ())))

    def _replace(self, name: str, weight: Weight) -> None:
        owner, own = holder_of(self.model, name)
        if is_stack(self.model, name):
            obstacle = _layers.stack_obstacle(name, owner)
        else:
            obstacle = _layers.obstacle(name, getattr(owner, own), owner)
        if obstacle:
            raise ValueError(f"{name}: it cannot be replaced: {obstacle}")
        put_weight(self.model, name, weight)
        self.quantized.add(name)

    def _load_tensor(self, saved: str, key: str) -> None:
        owner, _, member = key.rpartition(".")
        if key in self.state and place_of(key) not in self.quantized:
            self._assign(key, self._read(saved))
        elif member == "scales" and (act := find_activation(self.model, owner)):
            self._scale(act, self._read(saved))
        elif self._is_ignored(key):
            return
        elif not (layer := self._layer_above(saved, key)):
            self.unused.append(saved)
        # AutoGPTQ wrote a bias of zeros for layers that have none.
        elif member != "bias" or self._read(saved).any():
            raise ValueError(f"the layer {layer} has no use for it")

    def _scale(self, act: str, scales: torch.Tensor) -> None:
        if scales.ndim != 1 or not (scales.isfinite() & (scales != 0)).all():
            raise ValueError("it must be a vector of finite numbers, none of them zero")
        if (scales != 1).any():
            scale_activation(self.model, act, scales.to(self.dtype))

    def _layer_above(self, saved: str, key: str) -> str | None:
        """The layer to which a tensor that the model lacks would belong."""
        for _ in range(key.count(".")):
            saved = saved.rpartition(".")[0]
            weight = self.names.key_of(f"{saved}.weight")
            name = place_of(weight)
            if is_stack(self.model, name):
                return saved
            if weight in self.state and not [*self.model.get_submodule(name).children()]:
                return name
        return None

    def _assign(self, key: str, stored: torch.Tensor) -> None:
        if key not in self.state:
            self.unused.append(key)
            return
        if place_of(key) in self.quantized:
            raise ValueError("some of its parts are quantized, and others are dense")
        current = self.state[key]
        is_float = current.is_floating_point()
        if is_float and (stored.itemsize == 1 or not stored.is_floating_point()):
            if is_stack(self.model, key):
                raise ValueError(f"it is {stored.dtype}; quantized experts must be a layer each")
            raise ValueError(f"it is {stored.dtype}, but the checkpoint has no scales for it")
        if stored.shape != current.shape:
            raise ValueError(f"it is {[*stored.shape]}, but the model needs {[*current.shape]}")
        stays_fp32 = is_float and _layers.is_within(key, self.in_fp32)
        value = stored.to(torch.float32 if stays_fp32 else current.dtype)
        if isinstance(current, nn.Parameter):
            value = nn.Parameter(value, current.requires_grad)
        _completion.assign(self.model, key, value)
        self.loaded.add(key)

    def _complete(self) -> None:
        _completion.tie(self.model, self.loaded, self.quantized)
        self.loaded |= {key_at(self.model, name) for name in self.quantized}
        self.loaded.update(_completion.compute_unsaved(self.model, self.device))
        started = _completion.start_new_head(self.model, self.device) if self.is_other_class else []
        self.loaded.update(started)
        notes = []
        if self.unused:
            count, first = len(self.unused), self.unused[0]
            notes.append(f"the model has no use for {count} of the tensors, such as {first}")
        if key := _completion.first_missing(self.model, self.state.keys() - self.loaded):
            raise ValueError("; ".join([f"the tensor {key} is missing", *notes]))
        if not self.quantized:
            raise ValueError("its config says that it is quantized, but no layer is")
        if started:
            notes.append(f"the head is new, and needs training: {', '.join(started)}")
        for note in notes:
            warnings.warn(note, stacklevel=4)
