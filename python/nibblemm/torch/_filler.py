"""Filling a hollow model of transformers' from another tool's checkpoint, a layer at a time."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from nibblemm._files import blaming
from nibblemm.checkpoints._config import is_of_the_cache
from nibblemm.torch._checkpoint import Checkpoint
from nibblemm.torch._dense import is_stack, place_of
from nibblemm.torch._saved_layers import LayerReader, Layers, layers_among, stacks_among
from nibblemm.torch._saved_names import SavedNames
from nibblemm.torch._scaled_activation import find_activation, scale_activation
from nibblemm.torch._slots import TransformersSlots


class Filler(TransformersSlots):
    def __init__(self, model: Any, checkpoint: Checkpoint, device: Any, dtype: torch.dtype) -> None:
        super().__init__(model, device, dtype)
        self.checkpoint, self.names = checkpoint, SavedNames(model, self.state)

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
            if key in self.state or not (self.is_ignored(key) or self.is_other_class):
                for made, weight in reader.read(key, layers).items():
                    self.replace(place_of(made), weight)
            elif not self.is_ignored(key):
                self.unused += layers
        self.check_experts()
        converted = dict.fromkeys(filter(self.names.is_converted, keys))
        for key, tensor in self.names.convert(converted, self._read):
            with blaming(key):
                self.assign(key, tensor)
        for saved, key in keys.items():
            if saved not in converted:
                with blaming(saved):
                    self._load_tensor(saved, key)
        self.complete()
        if not self.quantized:
            raise ValueError("its config says that it is quantized, but no layer is")

    def _fill_stacks(self, keys: dict[str, str], reader: LayerReader) -> None:
        """Those whose experts are saved together. Their tensors leave `keys`."""
        for saved, members in stacks_among(keys, reader.layout.MEMBERS).items():
            if is_stack(self.model, place := self.names.key_of(saved)):
                self.replace(place, reader.read_stack(saved, members))
                for key in members.values():
                    del keys[key]

    def _read(self, saved: str) -> torch.Tensor:
        return self.checkpoint.tensor(saved, self.device)

    def _are_parameters(self, marks: list[str]) -> bool:
        """The model's own, with names such as "weight_scale"."""
        return all(
            self.names.key_of(m) in self.state and not self.names.is_converted(m) for m in marks
        )

    def _load_tensor(self, saved: str, key: str) -> None:
        owner, _, member = key.rpartition(".")
        if key in self.state and place_of(key) not in self.quantized:
            self.assign(key, self._read(saved))
        elif member == "scales" and (act := find_activation(self.model, owner)):
            self._scale(act, self._read(saved))
        elif self.is_ignored(key):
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
