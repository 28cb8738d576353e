"""What the user gives under `--additional-config.nibblemm`."""

from typing import Any, NamedTuple

import torch
from vllm import envs

from nibblemm._quantize_x import MIN_ROWS, quantize_x_flags
from nibblemm.checkpoints._config import quantize_x_for
from nibblemm.torch._layers import patterns_of
from nibblemm.vllm._stock import METHOD

_EXAMPLE = f"--additional-config.{METHOD}.scheme w4a16-g128"
_FOR_DENSE, _FOR_X = ("scheme", "search"), ("quantize_x", "min_rows")


class ProductOptions(NamedTuple):
    batch_invariant: bool
    quantize_x: str | None
    min_rows: int


def given_options(vllm_config: Any) -> dict[str, Any]:
    options, known = vllm_config.additional_config.get(METHOD, {}), (*_FOR_DENSE, *_FOR_X)
    if not isinstance(options, dict) or options.keys() - set(known):
        raise ValueError(f"the options are {options!r}; they may be {', '.join(known)}: {_EXAMPLE}")
    return options


def check_none_for_dense(vllm_config: Any) -> None:
    if wrong := {k: v for k, v in given_options(vllm_config).items() if k in _FOR_DENSE}:
        raise ValueError(f"the checkpoint is quantized already: remove the options {wrong}")


def dense_options(config: Any, vllm_config: Any) -> tuple[dict[str, str | None], bool]:
    """The schemes by patterns of names, and whether to search. None for a quantized checkpoint."""
    if config.quantization:
        return {}, False
    options = given_options(vllm_config)
    if not options.get("scheme"):
        raise ValueError(f"the checkpoint is dense, so it needs a scheme: {_EXAMPLE}")
    if not isinstance(search := options.get("search", False), bool):
        raise ValueError(f"search is {search!r}; it must be true or false")
    return patterns_of(options["scheme"]), search


def product_options(quantization: dict[str, Any], vllm_config: Any) -> ProductOptions:
    """Under batch invariance, the number of rows must not decide how X is rounded."""
    options, is_invariant = given_options(vllm_config), bool(envs.VLLM_BATCH_INVARIANT)
    quantize_x = options.get("quantize_x", quantize_x_for(quantization, torch.empty(0).device))
    if type(min_rows := options.get("min_rows", MIN_ROWS)) is not int:
        raise ValueError(f"min_rows is {min_rows!r}; it must be a whole number")
    quantize_x_flags(quantize_x, min_rows)
    return ProductOptions(is_invariant, quantize_x, 0 if is_invariant else min_rows)
