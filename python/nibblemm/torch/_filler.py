"""Filling a hollow model of transformers' from another tool's checkpoint, a layer at a time."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from nibblemm._files import blaming
from nibblemm._weight import Weight
from nibblemm.torch import _layers
from nibblemm.torch._checkpoint import Checkpoint
from nibblemm.torch._linear import dense_matrix, is_linear

# Older releases of transformers saved these buffers, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$")


def _matches(key: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


def _layers_among(keys: Iterable[str], members: Iterable[str]) -> dict[str, list[str]]:
    """The layers that have some of `members`, and which. A lone `weight` is a dense layer's."""
    layers = defaultdict(list)
    for key in keys:
        for member in members:
            if key.endswith(f".{member}"):
                layers[key.removesuffix(f".{member}")].append(member)
    return {name: found for name, found in layers.items() if found != ["weight"]}


class Filler:
    def __init__(self, model: Any, checkpoint: Checkpoint, device: Any, dtype: torch.dtype) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        self.model, self.checkpoint, self.device = model, checkpoint, device
        self.state = model.state_dict(keep_vars=True)
        # Merges and splits of tensors suit dense weights only.
        steps = get_model_conversion_mapping(model)
        self.renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self.in_fp32 = {*(model._keep_in_fp32_modules_strict or ())}
        if dtype == torch.float16:
            self.in_fp32 |= {*(model._keep_in_fp32_modules or ())}
        self.quantized: set[str] = set()
        self.loaded: set[str] = set()
        self.unused: list[str] = []

    def fill(self, reader: Any, config: Mapping[str, Any]) -> None:
        keys = dict.fromkeys(self.checkpoint.list_tensors())
        for saved, members in _layers_among(keys, reader.MEMBERS).items():
            marks = [f"{saved}.{member}" for member in members if member != "weight"]
            if all(self._rename(mark) in self.state for mark in marks):
                continue  # a parameter of the model's own, with a name such as "scales"
            for member in members:
                del keys[f"{saved}.{member}"]
            with blaming(saved):
                self._load_layer(saved, members, reader, config)
        for saved in keys:
            with blaming(saved):
                self._load_tensor(saved)
        self._tie()
        self._check_complete()

    def _rename(self, saved: str) -> str:
        """The model's name for a tensor of the checkpoint."""
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        key = rename_source_key(saved, self.renamings, [], prefix, self.state)[0]
        return saved if saved in self.state and key not in self.state else key

    def _is_ignored(self, key: str) -> bool:
        return _matches(key, (*_OBSOLETE, *(self.model._keys_to_ignore_on_load_unexpected or ())))

    def _load_layer(self, saved: str, members: list[str], reader: Any, config: Any) -> None:
        key = self._rename(f"{saved}.weight")
        name = key.removesuffix(".weight")
        if key not in self.state and self._is_ignored(key):
            return
        if key not in self.state or not is_linear(self.model.get_submodule(name)):
            raise ValueError(
                "it is quantized, but is no linear layer of the model; embeddings and the fused "
                "experts of a mixture are not supported"
            )
        tensors = {m: self.checkpoint.tensor(f"{saved}.{m}", self.device) for m in members}
        try:
            weight = reader.read(tensors, config, saved)
        except (KeyError, AttributeError, re.error) as error:
            raise ValueError(f"the quantization config is malformed: {error!r}") from None
        self._replace(name, weight)

    def _replace(self, name: str, weight: Weight) -> None:
        dense, parent = map(self.model.get_submodule, (name, name.rpartition(".")[0]))
        if obstacle := _layers.obstacle(name, dense, parent):
            raise ValueError(f"it cannot be replaced: {obstacle}")
        if weight.shape != (shape := tuple(dense_matrix(dense).shape)):
            raise ValueError(f"it is {weight.shape} in the checkpoint, but {shape} in the model")
        _layers.replace_layer(self.model, name, weight)
        self.quantized.add(name)

    def _load_tensor(self, saved: str) -> None:
        key = self._rename(saved)
        owner, _, member = key.rpartition(".")
        if key in self.state and not (owner in self.quantized and member == "weight"):
            self._assign(key, self._as_entry(key, self.checkpoint.tensor(saved, self.device)))
        elif owner in self.quantized:
            # AutoGPTQ wrote a bias of zeros for layers that have none.
            if member != "bias" or self.checkpoint.tensor(saved, "cpu").any():
                raise ValueError("the quantized layer has no use for it")
        elif not self._is_ignored(key):
            self.unused.append(saved)

    def _as_entry(self, key: str, stored: torch.Tensor) -> torch.Tensor:
        current = self.state[key]
        is_float = current.is_floating_point()
        if is_float and (stored.itemsize == 1 or not stored.is_floating_point()):
            raise ValueError(f"it is {stored.dtype}, but the checkpoint has no scales for it")
        if stored.shape != current.shape:
            raise ValueError(f"it is {[*stored.shape]}, but the model needs {[*current.shape]}")
        stays_fp32 = is_float and _layers.is_within(key, self.in_fp32)
        value = stored.to(torch.float32 if stays_fp32 else current.dtype)
        is_parameter = isinstance(current, nn.Parameter)
        return nn.Parameter(value, current.requires_grad) if is_parameter else value

    def _assign(self, key: str, value: torch.Tensor) -> None:
        owner, _, member = key.rpartition(".")
        setattr(self.model.get_submodule(owner), member, value)
        self.loaded.add(key)

    def _tie(self) -> None:
        """Whichever name of a tied pair the checkpoint held, the other takes its tensor."""
        ties = self.model.all_tied_weights_keys
        held = dict(self.model.named_parameters(remove_duplicate=False))
        for key, source in (*map(reversed, ties.items()), *ties.items()):
            if key in held and key not in self.loaded and source in self.loaded:
                held[key] = held[source]
                self._assign(key, held[key])
        self.model.all_tied_weights_keys = {
            key: source
            for key, source in ties.items()
            if key in held and held[key] is held.get(source)
        }

    def _check_complete(self) -> None:
        unused = self.unused and (
            f"the model has no use for {len(self.unused)} of the tensors, such as {self.unused[0]}"
        )
        optional = self.model._keys_to_ignore_on_load_missing
        for key, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            is_awaited = key in self.state and key not in self.loaded
            if tensor.is_meta or (is_awaited and not _matches(key, optional)):
                raise ValueError(f"the tensor {key} is missing" + (f"; {unused}" if unused else ""))
        if not self.quantized:
            raise ValueError("its config says that it is quantized, but no layer is")
        if unused:
            warnings.warn(unused, stacklevel=4)
