"""The tensors of a hollow model, and which of them a checkpoint has filled."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nibblemm._weight import Weight
from nibblemm.torch import _completion, _layers
from nibblemm.torch._choice import dense_partner
from nibblemm.torch._dense import holder_of, is_stack, key_at, place_of
from nibblemm.torch._replace import put_weight

# Older releases of transformers saved these buffers, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$")


class Slots:
    def __init__(self, model: Any, device: Any, in_fp32: Iterable[str]) -> None:
        self.model, self.device, self.in_fp32 = model, device, {*in_fp32}
        self.state = model.state_dict(keep_vars=True)
        self.quantized: set[str] = set()
        self.loaded: set[str] = set()
        self.unused: list[str] = []

    def is_ignored(self, key: str) -> bool:
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        return _completion.matches(key, (*_OBSOLETE, *patterns))

    def obstacle(self, place: str) -> str | None:
        owner, own = holder_of(self.model, place)
        if is_stack(self.model, place):
            return _layers.stack_obstacle(place, owner)
        return _layers.obstacle(place, getattr(owner, own), owner)

    def replace(self, place: str, weight: Weight) -> None:
        if obstacle := self.obstacle(place):
            raise ValueError(f"{place}: it cannot be replaced: {obstacle}")
        key = key_at(self.model, place)
        if _layers.is_within(key, self.in_fp32):  # the quantized weight takes the dense one's dtype
            _completion.assign(self.model, key, nn.Parameter(self.state[key].float()))
        put_weight(self.model, place, weight)
        self.quantized.add(place)

    def assign(self, key: str, stored: torch.Tensor) -> None:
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
        value = stored.to(self.dtype_at(key))
        if isinstance(current, nn.Parameter):
            value = nn.Parameter(value, current.requires_grad)
        _completion.assign(self.model, key, value)
        self.loaded.add(key)

    def dtype_at(self, key: str) -> torch.dtype:
        dtype = self.state[key].dtype
        is_kept = dtype.is_floating_point and _layers.is_within(key, self.in_fp32)
        return torch.float32 if is_kept else dtype

    def check_experts(self) -> None:
        for place in sorted(self.quantized):
            if partner := dense_partner(self.model, place):
                raise ValueError(f"{place}: it is quantized, but the experts' {partner} is not")

    def complete(self) -> None:
        """Refuses a model that lacks a tensor, and warns of those that were left."""
        notes = []
        if self.unused:
            count, first = len(self.unused), self.unused[0]
            notes.append(f"the model has no use for {count} of the tensors, such as {first}")
        filled = self.loaded | {key_at(self.model, place) for place in self.quantized}
        if key := _completion.first_missing(self.model, self.state.keys() - filled):
            raise ValueError("; ".join([f"the tensor {key} is missing", *notes]))
        for note in notes:
            warnings.warn(note, stacklevel=5)


class TransformersSlots(Slots):
    """Such a model also has tied tensors, and may have a head that the checkpoint lacks."""

    def __init__(self, model: Any, device: Any, dtype: torch.dtype) -> None:
        super().__init__(model, device, model._keep_in_fp32_modules_strict or ())
        if dtype == torch.float16:
            self.in_fp32 |= {*(model._keep_in_fp32_modules or ())}
        self.dtype, saved_as = dtype, model.config.architectures
        self.is_other_class = bool(saved_as) and type(model).__name__ not in saved_as

    def complete(self) -> None:
        _completion.tie(self.model, self.loaded, self.quantized)
        self.loaded.update(_completion.compute_unsaved(self.model, self.device))
        started = _completion.start_new_head(self.model, self.device) if self.is_other_class else []
        self.loaded.update(started)
        super().complete()
        if started:
            warnings.warn(
                f"the head is new, and needs training: {', '.join(started)}", stacklevel=4
            )
