"""From a GGUF file to a model of transformers' or of diffusers'."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nibblemm._container import FilePath
from nibblemm._files import blaming
from nibblemm.checkpoints._gguf_file import Contents, part_names, read_file
from nibblemm.torch import _gguf_diffusers, _gguf_names, _hollow
from nibblemm.torch._checkpoint import Folder
from nibblemm.torch._gguf_config import config_of, end_tokens
from nibblemm.torch._slots import TransformersSlots


def locate(source: FilePath, gguf_file: str | None, hub_options: Mapping[str, Any]) -> Path | None:
    """The file that `from_pretrained` was given, fetched with its other parts. None for none."""
    if gguf_file is not None:
        names = map(glob.escape, part_names(gguf_file))
        path = Folder(source, hub_options).fetch(list(names)) / gguf_file
    elif (path := Path(source)).is_dir() or not (path.is_file() or path.suffix == ".gguf"):
        return None
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    return path


def is_of_diffusers(model_class: Any) -> bool:
    return hasattr(model_class, "load_config")


def _check_family(model_class: Any, config: Any) -> None:
    """Another family's class may take the same tensors, and compute something else of them."""
    if not isinstance(config, getattr(model_class, "config_class", None) or object):
        raise ValueError(
            f"it holds a model of the type {config.model_type!r}, which {model_class.__name__} is "
            "not. Leave model_class out, or pass an Auto class"
        )


def _load_transformers(
    file: Contents, model_class: Any, device: Any, dtype: torch.dtype, options: dict[str, Any]
) -> Any:
    from huggingface_hub.errors import StrictDataclassError

    import nibblemm.torch.transformers  # noqa: F401 (registers our own method)

    for_model = {"dtype": dtype, "attn_implementation": options.pop("attn_implementation", None)}
    try:
        _hollow.configure(config := config_of(file), options)
        model_class = model_class or _hollow.class_for(config)
        _check_family(model_class, config)
        model = _hollow.transformers_model(model_class, config, **for_model)
    except (ArithmeticError, AssertionError, RuntimeError, StrictDataclassError) as error:
        raise ValueError(f"transformers makes no model of its metadata: {error}") from error
    slots = TransformersSlots(model, device, dtype)
    _gguf_names.fill(slots, file)
    slots.check_experts()
    slots.complete()
    if model.can_generate() and len(ends := end_tokens(file)) > 1:
        model.generation_config.eos_token_id = ends
    return model


def load(
    path: Path,
    model_class: Any,
    device: Any,
    dtype: Any,
    options: dict[str, Any],
    hub_options: Mapping[str, Any],
) -> Any:
    with blaming(path):
        file, dtype = read_file(path), _hollow.float_dtype(dtype or torch.float32)
        if is_of_diffusers(model_class):
            model = _gguf_diffusers.load(file, model_class, device, dtype, options, hub_options)
        else:
            model = _load_transformers(file, model_class, device, dtype, options)
    return model.to(device).eval()
