"""A checkpoint's quantized layers, as weights of the model's."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from nibblemm._files import blaming
from nibblemm._weight import Weight
from nibblemm.torch._dense import holder_of, layout_of, quantized_shape
from nibblemm.torch._moved_rows import follow, tracers
from nibblemm.torch._saved_names import SavedNames

Layers: TypeAlias = dict[str, list[str]]
"""By a layer's name, the last parts of its tensors' names."""


def layers_among(keys: Iterable[str], members: Iterable[str]) -> Layers:
    """A lone `weight` is a dense layer's, and a lone `scales` an activation's."""
    layers = defaultdict(list)
    for key in keys:
        for member in members:
            if key.endswith(f".{member}"):
                layers[key.removesuffix(f".{member}")].append(member)
    return {name: found for name, found in layers.items() if found not in (["weight"], ["scales"])}


def stacks_among(keys: Collection[str], members: Collection[str]) -> dict[str, dict[str, str]]:
    """By a stack's name, the key of each member. Experts that are saved together have keys such as
    `down_proj_scales`, and their `weight` is `down_proj` itself."""
    stacks: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        for member in members:
            if key.endswith(f"_proj_{member}"):
                name = key.removesuffix(f"_{member}")
                stacks[name][member] = key
                if "weight" in members and name in keys:
                    stacks[name]["weight"] = name
    return stacks


@contextmanager
def malformed_config() -> Iterator[None]:
    """Around a reader, which trusts a config to have its maker's structure."""
    try:
        yield
    except (KeyError, AttributeError, re.error) as error:
        raise ValueError(f"the quantization config is malformed: {error!r}") from None


@dataclass
class LayerReader:
    model: Any
    names: SavedNames
    layout: Any
    """A module of `nibblemm.checkpoints`."""
    config: Mapping[str, Any]
    read_tensor: Callable[[str], Tensor]

    def read(self, key: str, layers: Layers) -> dict[str, Weight]:
        """By the model's keys, what becomes of the saved layers that go to `key`: of one, or of
        those that transformers joins or splits."""
        first = next(iter(layers))
        with blaming(first):
            self._shape_of(key)
            if not self.names.is_converted(f"{first}.weight"):
                if len(layers) > 1:
                    raise ValueError(f"the checkpoint holds {key} under {len(layers)} names")
                return self._fitting({key: self._decode(first, layers[first], self.read_tensor)})
            try:
                return self._fitting(self._by_rows(layers))
            except ValueError:
                with suppress(ValueError):
                    return self._fitting(self._by_members(layers))
                raise

    def read_stack(self, saved: str, keys: dict[str, str]) -> Weight:
        """Experts that are saved together. `keys` has that of each member."""
        key = self.names.key_of(saved)
        interleaved = layout_of(*holder_of(self.model, key)).is_interleaved
        tensors = {member: self.read_tensor(name) for member, name in keys.items()}
        with blaming(saved), malformed_config():
            weight = self.layout.read_stack(tensors, self.config, saved, interleaved=interleaved)
            return self._fitting({key: weight})[key]

    def _decode(self, name: str, members: list[str], read: Callable[[str], Tensor]) -> Weight:
        tensors = {member: read(f"{name}.{member}") for member in members}
        with malformed_config():
            return self.layout.read(tensors, self.config, self.names.layer_names(name))

    def _by_rows(self, layers: Layers) -> dict[str, Weight]:
        """For layers that were quantized as they are saved."""
        weights = {
            f"{name}.weight": self._decode(name, members, self.read_tensor)
            for name, members in layers.items()
        }
        traced = self.names.convert(weights, tracers(weights).__getitem__)
        return {
            key: follow(layout_of(*holder_of(self.model, key)).to_stack(tracer), weights)
            for key, tracer in traced
        }

    def _by_members(self, layers: Layers) -> dict[str, Weight]:
        """For layers that were quantized as the model holds them. Saving then joined or split each
        of their tensors, even those that give a shape."""
        saved = [f"{name}.{member}" for name, members in layers.items() for member in members]
        tensors = dict(self.names.convert(saved, self.read_tensor))
        if not (made := layers_among(tensors, self.layout.MEMBERS)):
            raise ValueError("its tensors make no layer")
        return {
            self.names.key_of(f"{name}.weight"): self._decode(name, members, tensors.__getitem__)
            for name, members in made.items()
        }

    def _shape_of(self, key: str) -> tuple[int, ...]:
        if (shape := quantized_shape(self.model, key)) is None:
            raise ValueError(
                "it is quantized, but is no linear layer or expert of the model; quantized "
                "embeddings are not supported"
            )
        return shape

    def _fitting(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        for key, w in weights.items():
            if w.shape != (shape := self._shape_of(key)):
                raise ValueError(f"it is {w.shape} in the checkpoint, but {shape} in the model")
        return weights
