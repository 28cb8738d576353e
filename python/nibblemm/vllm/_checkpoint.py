"""A checkpoint's quantized layers, which reach the model as if they were dense.

Each becomes one tensor, `weight`, that is also a `Weight`. So vLLM renames and routes it as it does
for any model, and whatever reads it by mistake gets the right values.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from nibblemm._files import blaming
from nibblemm._weight import Weight
from nibblemm.checkpoints._config import is_of_the_cache, method_in, reader_for
from nibblemm.torch._description import METHOD
from nibblemm.torch._layers import is_within
from nibblemm.torch._loading import Settings
from nibblemm.torch._parameter import storage_of, tensor_of
from nibblemm.torch._saved_layers import malformed_config
from nibblemm.vllm._contents import OwnLayout, layers_and_stacks

RENAMED_BLOCK = ".block_sparse_moe.", ".mlp."
"""vLLM keeps the name in Mixtral's first files, and transformers has the second."""
EXPERTS = "experts"
"""The reason to leave them to vLLM, until a layer of ours claims them."""
_GROUP_AXES = {"scales": 0, "weight_scale": 1, "weight_scale_inv": 1}
"""Of the layouts that vLLM reads too: the axis of the scales that runs along K."""


class Checkpoint:
    def __init__(
        self, config: dict[str, Any], shapes: dict[str, list[int]], has_stock: bool
    ) -> None:
        self.config = config
        self.cache_scales = sorted(filter(is_of_the_cache, shapes))
        if method_in(config) == METHOD and hasattr(Settings(**config), "scaled_activations"):
            raise ValueError("vLLM's models have no place for the checkpoint's scaled_activations")
        layers, self._stacks = layers_and_stacks(shapes, self._layout()) if config else ({}, set())
        if config and not layers:
            raise ValueError(
                "the config says that the model is quantized, but no safetensors file holds a "
                "quantized layer"
            )
        stacked = {key.rpartition(".")[0] for key, shape in shapes.items() if len(shape) == 3}
        reasons = {name: self._refusal(name, stacked) for name in layers} if has_stock else {}
        self._members = {name: found for name, found in layers.items() if not reasons.get(name)}
        self._waiting: dict[str, dict[str, Tensor]] = {}
        self._interleaved: set[str] = set()
        self._of_other_ranks: set[str] = set()
        self._experts = {
            name: found for name, found in layers.items() if is_within(name, [EXPERTS])
        }
        self._groups = {
            name: shape[axis]
            for name in (self._experts if has_stock else ())
            for member, axis in _GROUP_AXES.items()
            if len(shape := shapes.get(f"{name}.{member}", [])) == 2
        }

        # These four go by vLLM's names for the layers, before it joins any.
        self.quantized = set(self._members)
        self.refused = {name: reason for name, reason in reasons.items() if reason}
        weights = {key.removesuffix(".weight") for key in shapes if key.endswith(".weight")}
        self.dense = weights - layers.keys()
        self._saved_names = {name: name for name in self._experts}

        self.latest: Any = None
        """The tensor that the model is loading, if it is quantized."""

    def _layout(self) -> Any:
        return OwnLayout if method_in(self.config) == METHOD else reader_for(self.config)

    def _refusal(self, name: str, stacked: set[str]) -> str | None:
        if name in stacked:
            return "stacked tensors"
        if is_within(name, ["embed_tokens"]):
            return "an embedding"
        try:
            with malformed_config():
                self._layout().check(self.config, name)
        except ValueError as refusal:
            return str(refusal)
        return EXPERTS if is_within(name, [EXPERTS]) else None

    def rename(self, new_key: Callable[[str], str | None]) -> None:
        def new(name: str) -> str:
            return (new_key(f"{name}.weight") or name).removesuffix(".weight")

        self.quantized, self.dense = set(map(new, self.quantized)), set(map(new, self.dense))
        self.refused = {new(name): reason for name, reason in self.refused.items()}
        self._saved_names = {new(name): saved for name, saved in self._saved_names.items()}

    def experts_at(self, prefix: str) -> dict[str, str]:
        """The quantized parts of a layer of experts: their names in the files, by vLLM's."""
        starts = [f"{prefix}."]
        if method_in(self.config) == METHOD:
            starts.append(starts[0].replace(*RENAMED_BLOCK))
        return {name: s for name, s in self._saved_names.items() if name.startswith((*starts,))}

    def has_stacks(self, prefix: str) -> bool:
        return not self._stacks.isdisjoint(self.experts_at(prefix).values())

    def cuts_a_group(self, prefix: str, ranks: int, equally: bool) -> bool:
        """Known before any tensor comes, while vLLM's own method can still take the layer."""
        parts = self.experts_at(prefix).items()
        downs = (saved for name, saved in parts if name.endswith((".down_proj", ".w2")))
        counts = (groups for name in downs if (groups := self._groups.get(name, 1)) > 1)
        return any(groups % ranks if equally else groups < ranks for groups in counts)

    def claim_experts(self, prefix: str, own: range, is_interleaved: bool) -> None:
        """`own` are this rank's. Reading the others would take time, and memory on the GPU."""
        for name in self.experts_at(prefix).values():
            self._members[name] = self._experts[name]
            if (index := name.split(".")[-2]).isdigit() and int(index) not in own:
                self._of_other_ranks.add(name)
            if is_interleaved and not name.endswith("down_proj"):
                self._interleaved.add(name)

    def has_all_experts(self) -> bool:
        """Whether our layers have claimed some, and vLLM's none."""
        claimed = self._members.keys() & self._experts.keys()
        return bool(claimed) and not any(name.endswith(EXPERTS) for name in self.refused)

    def _read(self, name: str, members: dict[str, Tensor]) -> Weight:
        layout = self._layout()
        with blaming(name), malformed_config():
            if name in self._stacks and layout is not OwnLayout:
                interleaved = name in self._interleaved
                return layout.read_stack(members, self.config, name, interleaved=interleaved)
            return layout.read(members, self.config, name)

    def decode(
        self, tensors: Iterable[tuple[str, Tensor]], device: torch.device, dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        """A layer's tensors may lie in several files, and come in several calls."""
        owners = {key: (name, m) for name, keys in self._members.items() for m, key in keys.items()}
        for key, tensor in tensors:
            if key not in owners:
                yield key, tensor
                continue
            name, member = owners[key]
            if name in self._of_other_ranks:
                continue
            members = self._waiting.setdefault(name, {})
            members[member] = tensor.to(device, copy=True)  # some loaders reuse their buffers
            if len(members) == len(self._members[name]):
                self.latest = tensor_of(
                    storage_of(self._read(name, self._waiting.pop(name)), dtype)
                )
                yield f"{name}.weight", self.latest
                self.latest = None

    def take_unfinished(self) -> list[str]:
        """The layers that lack a tensor. vLLM may withhold the codes of other stages' experts."""
        waiting, self._waiting = self._waiting, {}
        return [name for name in waiting if name in self._stacks or name not in self._experts]
