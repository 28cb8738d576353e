"""vLLM's own method for a checkpoint, which keeps the layers that nibblemm cannot serve."""

import copy
from typing import Any

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config

from nibblemm.checkpoints._config import METHODS, method_in, reader_for
from nibblemm.vllm._version import logger

METHOD = "nibblemm"
_READ_IN_PART = {
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
    "modelopt": "modelopt",
    "inc": "auto-round",
}
"""Methods of many kinds, by the names that vLLM gives to the kinds that we read."""


def as_saved(quantization: dict[str, Any]) -> dict[str, Any]:
    """vLLM writes its own name of the method into a config, or an empty one if there is none."""
    rest = dict(quantization)
    method = rest.pop("quant_method", "")
    return rest | {"quant_method": _READ_IN_PART.get(method, method)} if method else rest


def unreadable(quantization: dict[str, Any], stock: str) -> str | None:
    """What keeps a whole checkpoint with vLLM's method `stock`, if anything does."""
    if (method := method_in(quantization)) not in _READ_IN_PART.values():
        return None if method in (METHOD, *METHODS) else method
    try:
        reader_for(quantization).check(quantization)
    except ValueError as refusal:
        return f"this {method} checkpoint ({refusal})"
    return None if stock in _READ_IN_PART else f"this model's kind of {method}"


def stock_name(quantization: dict[str, Any], hf_config: Any) -> str | None:
    """The method that vLLM picks when none is asked for."""
    names = [name for name in QUANTIZATION_METHODS if name != METHOD]
    for kind in map(get_quantization_config, names):
        if name := kind.override_quantization_method(quantization, None, hf_config=hf_config):
            return name
    return method if (method := quantization.get("quant_method")) in names else None


def stock_config(
    quantization: dict[str, Any], model: str, hf_config: Any, revision: str | None
) -> Any:
    """None for a checkpoint that vLLM refuses."""
    if not quantization or not (name := stock_name(quantization, hf_config)):
        return None
    try:
        config = get_quantization_config(name).from_config(copy.deepcopy(quantization))
        config.maybe_update_config(model, hf_config=hf_config, revision=revision)
    except (AssertionError, NotImplementedError, ValueError) as refusal:
        logger.debug("vLLM's own %s refuses the checkpoint: %s", name, refusal)
        return None
    return config
