"""compressed-tensors' FP4 layouts. X stays floating point, whatever the config says of it."""

from nibblemm._weight import Weight
from nibblemm.checkpoints import _fp4
from nibblemm.checkpoints._parts import Config, Tensors, setting

MEMBERS = ("weight_global_scale", "input_global_scale")
SCHEMES = {f"{scheme}-pack-quantized": scheme for scheme in _fp4.GROUPS}


def check(scheme: str, weights: Config) -> None:
    setting(weights, "type", ("float",))
    setting(weights, "num_bits", (4,))
    setting(weights, "group_size", (_fp4.GROUPS[scheme],))
    setting(weights, "symmetric", (True,), True)
    setting(weights, "actorder", (False, "weight", "static"), False)  # these move no column


def read(tensors: Tensors, scheme: str) -> Weight:
    has_factor = scheme == "nvfp4"
    unused = {"weight_g_idx", *["weight_global_scale"] * (not has_factor)}
    if found := unused & tensors.keys():
        raise ValueError(f"it has {min(found)}, for which {scheme} has no place")
    factor = _fp4.take_factor(tensors, "weight_global_scale", divides=True) if has_factor else None
    return _fp4.read_matrix(tensors, "weight_packed", scheme, factor)
