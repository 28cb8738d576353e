"""A diffusers model from a GGUF file, by way of diffusers' converters for single files."""

from collections.abc import Mapping
from typing import Any

import torch

from nibblemm._files import blaming
from nibblemm.checkpoints._gguf_file import Contents
from nibblemm.torch import _hollow
from nibblemm.torch._gguf_rows import Tracing
from nibblemm.torch._slots import Slots

_FOR_THE_CONFIG = ("token", "cache_dir", "local_files_only", "force_download")
"""Of the Hub's options. The others, such as `revision`, are about the file's repository."""


def _single_file_entry(model_class: Any) -> Mapping[str, Any]:
    """Empty for a class that has no converter, and so takes only its own names."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as entries

    return next((entries[c.__name__] for c in model_class.__mro__ if c.__name__ in entries), {})


def _settings(
    file: Contents, model_class: Any, options: dict[str, Any], hub_options: Mapping[str, Any]
) -> dict[str, Any]:
    """Such files hold no config. With none given, it is that of the model which diffusers takes
    the file for."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    source, subfolder = options.pop("config", None), options.pop("subfolder", None)
    if source is None:
        shapes = {name: torch.empty(t.shape, device="meta") for name, t in file.tensors.items()}
        source = fetch_diffusers_config(shapes)["pretrained_model_name_or_path"]
        subfolder = subfolder or _single_file_entry(model_class).get("default_subfolder")
    passed = {key: value for key, value in hub_options.items() if key in _FOR_THE_CONFIG}
    settings = model_class.load_config(source, subfolder=subfolder, **passed)
    _hollow.check_options(options, model_class._get_init_keys(model_class).__contains__)
    return {key: value for key, value in settings.items() if key != "quantization_config"} | options


def _converted(model_class: Any, tensors: dict[str, Any], settings: dict[str, Any]) -> Any:
    if not (convert := _single_file_entry(model_class).get("checkpoint_mapping_fn")):
        return tensors
    name = model_class.__name__
    try:
        return convert(checkpoint=tensors, config=settings)
    except KeyError as error:
        raise ValueError(f"diffusers' converter for {name} finds no {error}") from None
    except (IndexError, RuntimeError) as error:
        raise ValueError(f"diffusers' converter for {name} fails on its tensors: {error}") from None


def load(
    file: Contents,
    model_class: Any,
    device: Any,
    dtype: torch.dtype,
    options: dict[str, Any],
    hub_options: Mapping[str, Any],
) -> Any:
    import nibblemm.torch.diffusers  # noqa: F401 (registers our own method)

    settings = _settings(file, model_class, options, hub_options)
    model = _hollow.build(lambda: model_class.from_config(settings))
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    slots, tracing = Slots(model, device, model._keep_in_fp32_modules or ()), Tracing(file.tensors)
    tensors = {}
    for name in file.tensors:
        with blaming(name):
            tensors[name] = tracing.stand_in(name)
    if not tensors.keys() >= slots.state.keys():
        tensors = _converted(model_class, tensors, settings)
    for key in list(tensors):
        with blaming(key):
            if key in slots.state:
                tracing.put(slots, key, tensors.pop(key))
            elif not slots.is_ignored(key):
                raise ValueError(f"{model_class.__name__} has no place for it under this config")
    slots.complete()
    return model
