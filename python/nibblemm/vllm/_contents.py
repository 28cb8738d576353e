"""What a checkpoint's files hold, known from their headers."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader.weight_utils import get_safetensors_files_in_index
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.utils import parse_safetensors_file_metadata

from nibblemm._format import MEMBERS
from nibblemm._weight import Weight
from nibblemm.torch._saved_layers import layers_among, stacks_among
from nibblemm.torch._state import weight_from


def saved_shapes(model: str, revision: str | None) -> dict[str, list[int]]:
    """Of the tensors that vLLM may load: a folder's index rules out other files but Mistral's."""
    if indexed := get_safetensors_files_in_index(model, "model.safetensors.index.json"):
        files = [*map(Path, indexed), *Path(model).glob("consolidated*.safetensors")]
        headers = [parse_safetensors_file_metadata(file) for file in files if file.is_file()]
    else:
        headers = [get_safetensors_params_metadata(model, revision=revision)]
    return {key: h[key]["shape"] for h in headers for key in h if key != "__metadata__"}


class OwnLayout:
    """What `save_pretrained` writes, as a module of `nibblemm.checkpoints` would read it."""

    MEMBERS = ("weight", *MEMBERS)

    @staticmethod
    def read(tensors: dict[str, Tensor], *_: Any) -> Weight:
        if "weight" not in tensors:
            raise ValueError("the tensor weight is missing")
        return weight_from(tensors, "")


def layers_and_stacks(
    keys: Collection[str], layout: Any
) -> tuple[dict[str, dict[str, str]], set[str]]:
    """By the name of each layer or stack, the key of each member. Then the stacks' names."""
    found = layers_among(keys, layout.MEMBERS).items()
    layers = {name: {member: f"{name}.{member}" for member in members} for name, members in found}
    if layout is OwnLayout:  # a stack's label lies under its own name
        stacks = {name: layers[name] | {"weight": name} for name in layers if name in keys}
    else:
        stacks = stacks_among(keys, layout.MEMBERS) if hasattr(layout, "read_stack") else {}
    return layers | stacks, set(stacks)
