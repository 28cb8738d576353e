"""AutoRound's integer weights, which it packs as GPTQ or AWQ does."""

import re

from nibblemm._weight import Weight
from nibblemm.checkpoints import _parts, awq, gptq
from nibblemm.checkpoints._parts import Config, Name, Tensors, names_in, setting

MEMBERS = gptq.MEMBERS

_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
}
_DENSE_BITS = 16


def _covers(key: str, name: str) -> bool:
    """A key is a name or a pattern. The name `mlp.gate` must not cover `mlp.gate_proj`."""
    if re.fullmatch(r"[\w.]+", key):
        return f".{key}." in f".{name}."
    return bool(re.search(key, name))


def _overrides(config: Config, name: Name) -> Config:
    """Those under the layer's own name, or else under the first key that covers it."""
    extra, names = config.get("extra_config") or {}, names_in(name)
    own = (extra[each] for each in names if each in extra)
    wider = (v for key, v in extra.items() if v and any(_covers(key, each) for each in names))
    found: Config = next(own, {}) or next(wider, {})
    return {key: value for key, value in found.items() if value is not None}


def _layer_config(config: Config, name: Name) -> Config:
    """As GPTQ's or AWQ's reader takes it."""
    config = {**config, **_overrides(config, name)}
    if name and config.get("bits") in (_DENSE_BITS, 2 * _DENSE_BITS):
        raise ValueError("it is quantized, but the config's extra_config says it is not")
    _parts.refuse_if_set(config, "rotation_config", "spinquant_config", "super_bits")
    setting(config, "data_type", ("int",), "int")
    setting(config, "act_bits", (_DENSE_BITS, 2 * _DENSE_BITS), _DENSE_BITS)
    layout = _PACKINGS[setting(config, "packing_format", tuple(_PACKINGS))]
    return {"format": layout} | {key: config.get(key) for key in ("bits", "group_size", "sym")}


def check(config: Config, name: Name = "") -> None:
    config = _layer_config(config, name)
    (awq if config["format"] == "gemm" else gptq).check(config)


def read(tensors: Tensors, config: Config, name: Name = "") -> Weight:
    """Gives `w2a16` to `w8a16`."""
    config = _layer_config(config, name)
    if config["format"] == "gemm":
        return awq.read(tensors, config)
    return gptq.decode(tensors, config, "packing_format")
