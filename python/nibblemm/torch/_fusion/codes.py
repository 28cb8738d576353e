"""X's codes and scales, made ahead of a product."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from nibblemm._dtypes import E4M3, I8
from nibblemm._format import OF_X, SCALE_BLOCK, Format

Codes = tuple[Tensor, Tensor]


def treatment_of(fmt: Format) -> tuple[int, int, int] | None:
    """Equal for weights that take the same codes of X. None if the format alone does not tell."""
    if not fmt.x_code_dtype or any(name in fmt.members for name in OF_X):
        return None
    return fmt.x_code_dtype, fmt.x_scale_cols, fmt.hadamard


def is_for_torch(fmt: Format) -> bool:
    """Whether `quantize_in_torch` gives its codes."""
    is_even = fmt.x_scale_cols == 1 or fmt.k % SCALE_BLOCK == 0
    return (
        bool(treatment_of(fmt)) and fmt.x_code_dtype in (I8, E4M3) and not fmt.hadamard and is_even
    )


def suits_compiler(fmt: Format, x: Tensor) -> bool:
    """Whether a compiler can put `quantize_in_torch` into the kernel that writes X."""
    if not is_dynamo_compiling() or is_exporting() or not is_for_torch(fmt):
        return False
    is_plain = fmt.x_code_dtype == I8 or not x.is_cuda
    return is_plain or torch.cuda.get_device_capability(x.device) >= (
        8,
        9,
    )  # as Triton's e4m3 needs


def quantize_in_torch(x: Tensor, fmt: Format) -> Codes:
    """The arithmetic of src/portable/activations.h."""
    is_int8 = fmt.x_code_dtype == I8
    groups = x.float().unflatten(-1, (fmt.x_scale_cols, -1))
    largest = groups.abs().amax(-1, keepdim=True)
    scales = torch.where(largest < torch.inf, largest / (127.5 if is_int8 else 448.0), torch.nan)
    ratios = torch.where(scales > 0, groups / scales, 0.0).flatten(-2)
    if is_int8:
        return ratios.round().clamp(-128, 127).to(torch.int8), scales.squeeze(-1)
    return ratios.clamp(-448, 448).to(torch.float8_e4m3fn), scales.squeeze(-1)
