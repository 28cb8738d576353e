"""Making a stack from its experts."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm import stack
from nibblemm._files import blaming
from nibblemm._format import SPARSE
from nibblemm._weight import Weight
from nibblemm.torch._cuts import byte_members
from nibblemm.torch._dense import holder_of, is_conv1d, key_at, layout_of
from nibblemm.torch._guide import Guide
from nibblemm.torch._layout import Layout
from nibblemm.torch._linear import quantize_matrix

_SYMMETRIC = re.compile(r"w(?P<bits>\d)a16(-g\d+)?")


def _quantize(
    matrix: Tensor, scheme: str, guide: Guide | None, expert: int, **options: Any
) -> Weight:
    if guide:
        return guide.quantize(matrix, scheme, expert, **options)
    return quantize_matrix(matrix, scheme, **options)


def _quantize_stack(dense: Tensor, layout: Layout, quantize: Any, device: Any) -> Weight:
    """One expert at a time, so that they are never all reordered or moved at once."""

    def expert(e: int, scale_dtype: str | None = None) -> Weight:
        matrix = layout.to_stack(dense.detach()[e].to(device)).contiguous()
        return quantize(matrix, expert=e, scale_dtype=scale_dtype)

    if dense.is_meta:
        return stack([expert(0)] * len(dense))
    experts = [expert(e) for e in range(len(dense))]
    if len({weight._format.key for weight in experts}) > 1:  # some have scales that need fp32
        experts = [expert(e, "float32") for e in range(len(dense))]
    return stack(experts)


def quantize_for(
    model: nn.Module,
    place: str,
    dense: Tensor,
    scheme: str,
    search: bool,
    device: Any = None,
    guide: Guide | None = None,
) -> Weight:
    """The weight for a layer or a stack, from values that are laid out as its parameter is.

    device: where to make it. By default that of `dense`.
    """
    module, name = holder_of(model, key_at(model, place))
    quantize = functools.partial(_quantize, scheme=scheme, guide=guide, search=search)
    with blaming(place):
        if name != "weight":
            return _quantize_stack(dense, layout_of(module, name), quantize, device)
        return quantize((dense.T if is_conv1d(module) else dense).to(device), expert=0)


def alike(weights: Sequence[Weight]) -> list[Weight]:
    """The same values, with a permutation and zero points in all if any has them, and with `-s24`
    only if all have it.

    A reader leaves those out where they change nothing, as in an expert that calibration missed.
    """
    wanted = {name for w in weights for name in w._format.members} & {"perm", "zeros"}
    suffix = SPARSE if all(w._format.is_sparse for w in weights) else ""

    def widened(w: Weight) -> Weight:
        scheme = w.scheme.removesuffix(SPARSE)
        if wanted <= w._format.members.keys() and scheme + suffix == w.scheme:
            return w
        plain = byte_members(w)
        if "perm" in wanted - plain.keys():
            plain["perm"] = torch.arange(w.shape[1], dtype=torch.int32, device=w.device)
        if "zeros" in wanted - plain.keys() and (found := _SYMMETRIC.fullmatch(scheme)):
            middle = 1 << int(found["bits"]) - 1
            plain["zeros"] = torch.full_like(plain["scales"], middle, dtype=torch.uint8)
            scheme += "-zp"
        return Weight.from_codes(scheme=scheme + suffix, **plain)

    return [widened(w) for w in weights]
