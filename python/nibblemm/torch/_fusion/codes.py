"""X's codes and scales, made ahead of a product."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental import symbolic_shapes

from nibblemm._dtypes import E4M3, I8
from nibblemm._format import OF_X, SCALE_BLOCK, Format
from nibblemm._quantize_x import flags_at, x_code_dtype
from nibblemm._torch.places import has_fp8_cores
from nibblemm.torch._tracing import is_exporting

Codes = tuple[Tensor, Tensor]


class Treatment(NamedTuple):
    """Equal for products that take the same codes of X."""

    dtype: int
    scale_cols: int
    hadamard: int


def treatment_of(fmt: Format, flags: int) -> Treatment | None:
    """None if X is not quantized, or if the weight's own values act on it."""
    dtype = x_code_dtype(fmt, flags)
    if not dtype or any(name in fmt.members for name in OF_X):
        return None
    return Treatment(dtype, fmt.x_scale_cols or 1, fmt.hadamard)


def treatment_at(fmt: Format, flags: int, x: Tensor) -> Treatment | None:
    """None also if it depends on a number of rows that compiled code leaves open."""
    rows = math.prod(x.shape[:-1])
    if not is_dynamo_compiling() or symbolic_shapes.has_static_value(rows):
        return treatment_of(fmt, flags_at(fmt, flags, rows))
    of_fewest = treatment_of(fmt, flags_at(fmt, flags, 0))
    return of_fewest if of_fewest == treatment_of(fmt, flags) else None


def is_for_torch(treatment: Treatment, k: int) -> bool:
    """Whether `quantize_in_torch` gives its codes."""
    is_even = treatment.scale_cols == 1 or k % SCALE_BLOCK == 0
    return treatment.dtype in (I8, E4M3) and not treatment.hadamard and is_even


def suits_compiler(treatment: Treatment, x: Tensor) -> bool:
    """Whether a compiler can put `quantize_in_torch` into the kernel that writes X."""
    if not is_dynamo_compiling() or is_exporting() or not is_for_torch(treatment, x.shape[-1]):
        return False
    needs_ada = treatment.dtype == E4M3 and x.is_cuda  # for Triton's e4m3
    return not needs_ada or has_fp8_cores(x.device)


def quantize_in_torch(x: Tensor, treatment: Treatment) -> Codes:
    """The arithmetic of src/portable/activations.h."""
    is_int8 = treatment.dtype == I8
    groups = x.float().unflatten(-1, (treatment.scale_cols, -1))
    largest = groups.abs().amax(-1, keepdim=True)
    # By a plain number, torch would multiply by the reciprocal on a GPU.
    limit = largest.new_full((), 127.5 if is_int8 else 448.0)
    scales = torch.where(largest < torch.inf, largest / limit, torch.nan)
    ratios = torch.where(scales > 0, groups / scales, 0.0).flatten(-2)
    if is_int8:
        return ratios.round().clamp(-128, 127).to(torch.int8), scales.squeeze(-1)
    return ratios.clamp(-448, 448).to(torch.float8_e4m3fn), scales.squeeze(-1)
