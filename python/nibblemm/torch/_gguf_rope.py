"""A GGUF file's rotary embeddings, as transformers' `rope_parameters`.

transformers' own table has the base alone, which is wrong for a model with a stretched context.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nibblemm.checkpoints._gguf_file import Stored
from nibblemm.torch._gguf_settings import Settings

FACTORS = _LLAMA3, _SHORT, _LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
"""Tensors that divide the frequencies."""
USUAL_BASE = 10000.0
_LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_CONTEXT = 8192
_CONTEXT = "original_max_position_embeddings"
_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


def _factors(tensors: Mapping[str, Stored], name: str, width: int) -> list[float]:
    if name not in tensors:
        raise ValueError(f"the tensor {name} is missing")
    _, kind, shape, data = tensors[name]
    if (kind, shape) != ("F32", (width // 2,)):
        raise ValueError(f"{name}: it is {kind} {[*shape]}; it must be F32 [{width // 2}]")
    factors = data.view("<f4")
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise ValueError(f"{name}: its values must be positive and finite")
    return factors.tolist()


def _from_factors(factors: list[float], base: float, context: int) -> dict[str, Any]:
    """Llama 3's rule, if that gives these factors. Any others are listed, as for LongRoPE."""
    low, high, most = *_LLAMA3_BAND.values(), max(factors)
    turns = _LLAMA3_CONTEXT / (2 * math.pi) * base ** -np.linspace(0, 1, len(factors), False)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    if np.allclose(factors, 1 / (kept + (1 - kept) / most), rtol=1e-5):
        return {"rope_type": "llama3", "factor": most, _CONTEXT: _LLAMA3_CONTEXT} | _LLAMA3_BAND
    listed = {"short_factor": factors, "long_factor": factors, _CONTEXT: context}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0} | listed


def _scaling(
    settings: Settings, tensors: Mapping[str, Stored], base: float, width: int
) -> dict[str, Any]:
    kind, context = settings.own("rope.scaling.type"), settings.number("context_length")
    original = settings.number("rope.scaling.original_context_length", context)
    held = [name for name in FACTORS if name in tensors]
    if held == [_LLAMA3] and kind in (None, "none"):
        return _from_factors(_factors(tensors, _LLAMA3, width), base, context)
    if held and _LLAMA3 not in held and kind in (None, "longrope"):
        return {
            "rope_type": "longrope",
            "short_factor": _factors(tensors, _SHORT, width),
            "long_factor": _factors(tensors, _LONG, width),
            "factor": context / original,
            "attention_factor": settings.number("rope.scaling.attn_factor", 1.0),
            _CONTEXT: original,
        }
    if held or kind not in (None, "none", "linear", "yarn"):
        beside = f" beside {' and '.join(held)}" if held else ""
        raise ValueError(f"rope.scaling.type is {kind!r}{beside}, which is not supported")
    factor = float(settings.number("rope.scaling.factor", 1))
    if kind == "yarn":
        given = {key: settings.number(f"rope.scaling.{name}", None) for key, name in _YARN.items()}
        betas = {key: value for key, value in given.items() if value}
        return {"rope_type": "yarn", "factor": factor, _CONTEXT: original} | betas
    is_linear = kind != "none" and factor != 1
    return {"rope_type": "linear", "factor": factor} if is_linear else {"rope_type": "default"}


def rope_parameters(
    settings: Settings, tensors: Mapping[str, Stored], head: int, may_be_partial: bool
) -> dict[str, Any]:
    base = settings.number("rope.freq_base", USUAL_BASE)
    width = settings.number("rope.dimension_count", head)
    if width > head or (width < head and not may_be_partial):
        raise ValueError(f"rope.dimension_count is {width}, but a head has {head} channels")
    partial = {"partial_rotary_factor": width / head} if width < head else {}
    return {"rope_theta": base} | partial | _scaling(settings, tensors, base, width)
