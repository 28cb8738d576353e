"""Building a model with no values, for a checkpoint to fill."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from nibblemm._dtypes import dtype_id
from nibblemm._torch.places import TORCH_DTYPES


def float_dtype(dtype: Any) -> torch.dtype:
    return TORCH_DTYPES[dtype_id("dtype", dtype)]


def check_options(options: Mapping[str, Any], is_setting: Callable[[str], bool]) -> None:
    for key in options:
        if not is_setting(key):
            raise ValueError(f"{key} is no option of from_pretrained, the Hub or the config")


def configure(config: Any, options: Mapping[str, Any]) -> None:
    """Sets values of a config of transformers'."""
    check_options(options, lambda key: hasattr(config, key))
    for key, value in options.items():
        setattr(config, key, value)


def class_for(config: Any) -> Any:
    import transformers

    name = (config.architectures or [""])[0]
    if not hasattr(transformers, name):
        raise ValueError(f"transformers has no architecture {name!r}: pass model_class")
    return getattr(transformers, name)


def build(make: Callable[[], Any]) -> Any:
    """Parameters are on the meta device. Buffers are real, since no checkpoint holds them all."""
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, value: nn.Parameter | None) -> Any:
        if value is None or value.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(value.to("meta"), value.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return make()


def transformers_model(model_class: Any, config: Any, **options: Any) -> Any:
    make = getattr(model_class, "from_config", None) or model_class._from_config
    return build(lambda: make(config, **options))
