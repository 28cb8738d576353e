"""What the FP4 layouts share: two e2m1 codes to a byte, the even column's low."""

import torch
from torch import Tensor

from nibblemm._weight import Weight
from nibblemm.checkpoints import _parts
from nibblemm.checkpoints._parts import FLOATS, Tensors, ceil_div, fields, take

GROUPS = {"mxfp4": 32, "nvfp4": 16}
_SCALE_DTYPES = {"mxfp4": (torch.uint8, torch.float8_e8m0fnu), "nvfp4": (torch.float8_e4m3fn,)}


def take_scales(tensors: Tensors, name: str, scheme: str, *shape: int) -> Tensor:
    """As bytes, since torch has few operations on 8-bit floats."""
    return take(tensors, name, _SCALE_DTYPES[scheme], *shape).view(torch.uint8)


def take_factor(tensors: Tensors, name: str, divides: bool = False) -> float:
    """What nvfp4's tensor-wide scale multiplies by."""
    stored = take(tensors, name, FLOATS, 1).float()
    factor = stored.reciprocal() if divides else stored
    if not (stored.isfinite() & factor.isfinite() & (factor >= 0)):
        raise ValueError(f"{name} is {stored.item()}; it must be positive and finite")
    return factor.item()


def matrix(scheme: str, pairs: Tensor, scales: Tensor, factor: float | None = None) -> Weight:
    return Weight.from_codes(fields(pairs, 4, 2), scales, scheme, row_scales=factor)


def read_matrix(tensors: Tensors, name: str, scheme: str, factor: float | None) -> Weight:
    """From the tensor `name` [N, K / 2], and `weight_scale`."""
    pairs = take(tensors, name, torch.uint8, None, None)
    groups = ceil_div(2 * pairs.shape[1], GROUPS[scheme])
    scales = take_scales(tensors, "weight_scale", scheme, len(pairs), groups)
    return matrix(scheme, pairs, scales, factor)


def experts(
    scheme: str, pairs: Tensor, scales: Tensor, interleaved: bool, factor: float | None = None
) -> Weight:
    """From [E, N, K / 2] and [E, N, groups]. Only one expert's codes are ever a byte each."""
    return _parts.experts(lambda p, s: matrix(scheme, p, s, factor), pairs, scales, interleaved)
