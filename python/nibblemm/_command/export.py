"""A quantized model as a compressed-tensors checkpoint, which runs without nibblemm."""

import copy
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from nibblemm._files import blaming
from nibblemm._format import make_format
from nibblemm._weight import Weight, wrap
from nibblemm.checkpoints import _compressed_writer as writer
from nibblemm.torch._cuts import take_rows
from nibblemm.torch._dense import (
    holder_of,
    is_conv1d,
    is_linear,
    is_stack,
    key_at,
    layout_of,
    place_of,
)
from nibblemm.torch._dense import quantized_shape as shape_at
from nibblemm.torch._layout import PLAIN
from nibblemm.torch._parameter import format_of
from nibblemm.torch._state import WholeWeights


def candidates(rows: int | None) -> list[str]:
    """Those that vLLM's own kernels run."""
    return ["w4a16", "w4a16-g128", "w4a16-g64", "w4a16-g32", "w8a16", *["w8a8"] * bool(rows)]


def check_scheme(scheme: str) -> None:
    writer.describe(make_format(scheme, 1, 1 << 15))


def _saved_rows(model: Any, place: str) -> dict[str, Tensor]:
    """The layers that the model's files have for a place, each with its rows of that place."""
    key = key_at(model, place)
    module, name = holder_of(model, key)
    shape = (shape_at(model, key) or ())[:-1]
    # Two columns, since transformers 5.17 squeezes every axis of one as it splits a stack.
    numbers = torch.arange(math.prod(shape)).view(*shape, 1).expand(*shape, 2)
    saved = revert_weight_conversion(model, {key: numbers})
    are_layers = all(k.endswith(".weight") and rows.shape[1:] == (2,) for k, rows in saved.items())
    if is_conv1d(module) or layout_of(module, name) != PLAIN or not are_layers:
        raise ValueError("compressed-tensors holds only weights that are saved as [N, K]")
    return {name.removesuffix(".weight"): rows[:, 0] for name, rows in saved.items()}


def check_model(model: Any, schemes: Mapping[str, str]) -> None:
    for place, scheme in schemes.items():
        k = (shape_at(model, key_at(model, place)) or ())[-1]
        with blaming(place):
            writer.describe(make_format(scheme, 1, k))
            _saved_rows(model, place)


def _saved_layers(model: Any, place: str) -> Iterator[tuple[str, Weight]]:
    parameter = model.get_parameter(key_at(model, place))
    whole = wrap(parameter._format, parameter._packed)
    n = whole._format.n
    for name, rows in _saved_rows(model, place).items():
        matrix = whole[int(rows[0]) // n] if whole._format.experts else whole
        yield name, take_rows(matrix, rows % n)


def _dense_tensors(model: Any) -> dict[str, Tensor]:
    state = model.state_dict(destination=WholeWeights())
    left_out = model.all_tied_weights_keys.keys() | {
        k for k, t in state.items() if isinstance(t, Weight)
    }
    return revert_weight_conversion(model, {k: t for k, t in state.items() if k not in left_out})


def save(model: Any, places: Iterable[str], folder: Path) -> None:
    """The config has both names of a layer: vLLM goes by the file's, transformers by its own."""
    tensors, targets = _dense_tensors(model), defaultdict[str, set[str]](set)
    ignored = {place_of(key) for key, tensor in tensors.items() if tensor.ndim == 2}
    ignored |= {n for n, m in model.named_modules() if is_linear(m) and not format_of(m.weight)}
    for place in places:
        for name, weight in _saved_layers(model, place):
            tensors |= {f"{name}.{member}": t.cpu() for member, t in writer.write(weight).items()}
            names = {name} if is_stack(model, place) else {name, place}
            targets[json.dumps(writer.describe(weight._format))] |= names
    groups = [json.loads(group) | {"targets": sorted(names)} for group, names in targets.items()]
    max(groups, key=lambda group: len(group["targets"]))["targets"] = ["Linear"]  # all the rest
    config = copy.deepcopy(model.config)
    config.quantization_config = writer.config_of(groups, sorted(ignored))
    save_torch_state_dict(tensors, folder, metadata={"format": "pt"})
    model.generation_config.save_pretrained(folder)
    config.save_pretrained(folder)
