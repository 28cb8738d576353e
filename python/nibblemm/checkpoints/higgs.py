"""HIGGS, as transformers saves it in FLUTE's layout."""

import torch

from nibblemm._weight import Weight
from nibblemm.checkpoints._parts import FLOATS, Config, Tensors, setting, take
from nibblemm.compat.flute import prepack

MEMBERS = ("weight", "scales", "tables", "tables2")


def read(tensors: Tensors, config: Config, name: str = "") -> Weight:
    """Gives a `lut` scheme with a rotation. K includes any padding to whole Hadamard blocks."""
    bits = setting(config, "bits", (2, 3, 4))
    if (metadata := (config.get("tune_metadata") or {}).get(name)) is None:
        raise ValueError(f"the config's tune_metadata has no {name!r}")
    pairs = take(tensors, "tables2", FLOATS[:2], 1 << bits, 1 << bits, 2)
    return prepack(
        take(tensors, "weight", torch.int16, None, None),
        take(tensors, "scales", FLOATS[:2], None, None),
        pairs.clone(memory_format=torch.contiguous_format).view(torch.float32),
        bits,
        config["group_size"],
        metadata["template_id"],
        config["hadamard_size"],
    )
