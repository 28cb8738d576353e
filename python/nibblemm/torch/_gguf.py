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
from nibblemm.torch._gguf_config import config_of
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


def _load_transformers(
    file: Contents, model_class: Any, device: Any, dtype: torch.dtype, options: dict[str, Any]
) -> Any:
    from huggingface_hub.errors import StrictDataclassError

    import nibblemm.torch.transformers  # noqa: F401 (registers our own method)

    for_model = {"dtype": dtype, "attn_implementation": options.pop("attn_implementation", None)}
    try:
        _hollow.configure(config := config_of(file), options)
        model_class = model_class or _hollow.class_for(config)
        model = _hollow.transformers_model(model_class, config, **for_model)
    except (ArithmeticError, AssertionError, RuntimeError, StrictDataclassError) as error:
        raise ValueError(f"transformers makes no model of its metadata: {error}") from error
    slots = TransformersSlots(model, device, dtype)
    _gguf_names.fill(slots, file)
    slots.check_experts()
    slots.complete()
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
        if hasattr(model_class, "load_config"):
            model = _gguf_diffusers.load(file, model_class, device, dtype, options, hub_options)
        else:
            model = _load_transformers(file, model_class, device, dtype, options)
    return model.to(device).eval()
