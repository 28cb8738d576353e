"""Which tool quantized a checkpoint, and how."""

import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from nibblemm._torch.places import has_fp8_cores

METHODS = (
    *("gptq", "awq", "auto-round", "bitsandbytes", "compressed-tensors"),
    *("fp8", "higgs", "mxfp4", "modelopt", "w4afp8"),
)
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
CONFIG_FILES = tuple(_OWN_FILES)
_OF_THE_CACHE = re.compile(
    r"\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.([kv]_bias|output_scale))$"
)


def is_of_the_cache(key: str) -> bool:
    """Whether a tensor is for rounding the KV cache or attention's operands, and no weight."""
    return bool(_OF_THE_CACHE.search(key))


def quantization_config(
    model: Mapping[str, Any], read_json: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """`model` is config.json. `read_json` gives another file, or nothing if there is none."""
    for key in ("quantization_config", "compression_config"):
        if found := model.get(key) or (model.get("text_config") or {}).get(key):
            return read_json("quantize_config.json") | found
    for name, method in _OWN_FILES.items():
        if found := read_json(name):
            return {"quant_method": method} | found
    return {}


def method_in(quantization: Mapping[str, Any]) -> Any:
    """Older configs of bitsandbytes' and ModelOpt's do not name it."""
    if "quant_method" in quantization:
        return quantization["quant_method"]
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if quantization.keys() & {"quant_algo", "quantization"} else None


def reader_for(quantization: Mapping[str, Any]) -> Any:
    """A module of this package."""
    if (method := method_in(quantization)) not in METHODS:
        raise ValueError(f"quant_method is {method!r}; supported: {', '.join(METHODS)}")
    return importlib.import_module(f"nibblemm.checkpoints.{method.replace('-', '_')}")


def quantize_x_for(quantization: Mapping[str, Any], device: Any) -> str | None:
    """What a checkpoint's weights were made for, if the device gains by it."""
    if method_in(quantization) not in METHODS or not has_fp8_cores(device):
        return None
    wants_fp8_x = getattr(reader_for(quantization), "wants_fp8_x", None)
    return "fp8" if wants_fp8_x and wants_fp8_x(quantization) else None
