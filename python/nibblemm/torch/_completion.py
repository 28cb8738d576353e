"""What a model still lacks once a checkpoint is in it: tied tensors, and a new head."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


def matches(key: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


def assign(model: nn.Module, key: str, value: Tensor) -> None:
    owner, _, member = key.rpartition(".")
    setattr(model.get_submodule(owner), member, value)


def tie(model: Any, loaded: set[str], quantized: set[str]) -> None:
    """Whichever name of a tied pair the checkpoint held, the other takes its tensor."""
    ties = {
        key: source
        for key, source in model.all_tied_weights_keys.items()
        if quantized.isdisjoint(name.removesuffix(".weight") for name in (key, source))
    }
    held = dict(model.named_parameters(remove_duplicate=False))
    for key, source in (*map(reversed, ties.items()), *ties.items()):
        if key not in held or source not in held or source not in loaded:
            continue
        if key not in loaded or torch.equal(held[key], held[source]):
            held[key] = held[source]
            assign(model, key, held[key])
            loaded.add(key)
    model.all_tied_weights_keys = {
        key: source for key, source in ties.items() if key in held and held[key] is held.get(source)
    }


def _initialize(model: Any, is_wanted: Callable[[str], bool], device: Any) -> list[str]:
    """Starts the modules of which nothing was loaded, and returns the keys that got values."""
    started = []
    for name, module in model.named_modules():
        own = dict(module.named_parameters(name, recurse=False))
        if not own or not all(tensor.is_meta and is_wanted(key) for key, tensor in own.items()):
            continue
        for key, hollow in own.items():
            blank = torch.full_like(hollow, torch.nan, device=device)
            assign(model, key, nn.Parameter(blank, hollow.requires_grad))
        with torch.no_grad():
            getattr(module, "reset_parameters", lambda: None)()
            model._init_weights(module)
        started += [key for key in own if not model.get_parameter(key).isnan().any()]
    return started


def compute_unsaved(model: Any, device: Any) -> list[str]:
    """Parameters that the model never saves, such as Marian's sinusoids."""
    return _initialize(model, (model._keys_to_ignore_on_save or ()).__contains__, device)


def start_new_head(model: Any, device: Any) -> list[str]:
    """A head lies outside the base model, but for the pooler, which only some heads keep."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    return _initialize(
        model, lambda key: not key.startswith(prefix) or ".pooler." in f".{key}", device
    )


def first_missing(model: Any, awaited: set[str]) -> str | None:
    """`awaited`: the keys of the dense model's state that have got no value."""
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None)
    for key, tensor in model.named_parameters():
        if tensor.is_meta or key in awaited:
            return key
    for key, tensor in model.named_buffers():
        if tensor.is_meta or (key in awaited and not matches(key, optional)):
            return key
    return None
