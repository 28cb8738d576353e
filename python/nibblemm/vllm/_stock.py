"""vLLM's own method for a checkpoint, which keeps the layers that nibblemm cannot serve."""

import copy
from typing import Any

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config

from nibblemm.vllm._version import logger

METHOD = "nibblemm"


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
