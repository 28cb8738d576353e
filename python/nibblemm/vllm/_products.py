"""The products that a server makes, and their kernels."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nibblemm._dtypes import E4M3, I8
from nibblemm._format import OF_X, Format
from nibblemm._linear import product_flags
from nibblemm._prepare import prepare
from nibblemm._product import Product
from nibblemm._torch import dispatch
from nibblemm._torch.places import DTYPE_IDS, TORCH_DTYPES
from nibblemm._weight import Weight


def _is_fast(fmt: Format) -> bool:
    """vLLM's own kernels for this scheme keep their sums in the tensor core, too."""
    return fmt.scheme == "fp8"


def _has_plain_row_codes(fmt: Format) -> bool:
    """Whether a row of X is only divided by its largest value, and rounded to 8 bits."""
    has_more = fmt.hadamard or fmt.scheme == "fp8-b128" or fmt.members.keys() & set(OF_X)
    return fmt.x_code_dtype in (I8, E4M3) and not has_more


def _row_codes(x: Tensor, code_dtype: int) -> tuple[Tensor, Tensor]:
    """`quantize_activations`, in ops that Inductor fuses with the norm or activation before it."""
    values = x.float()
    scales = values.abs().amax(-1, keepdim=True) / (448.0 if code_dtype == E4M3 else 127.5)
    values = values / torch.where(scales == 0, 1.0, scales)
    values = values.clamp(-448, 448) if code_dtype == E4M3 else values.round().clamp(-128, 127)
    return values.to(TORCH_DTYPES[code_dtype]), scales


def multiply(
    x: Tensor, fmt: Format, packed: Tensor, bias: Tensor | None, batch_invariant: bool
) -> Tensor:
    operands, out_dtype = {"bias": bias}, 0
    if torch.compiler.is_compiling() and _has_plain_row_codes(fmt):
        out_dtype = DTYPE_IDS[x.dtype]
        x, operands["x_scales"] = _row_codes(x, fmt.x_code_dtype)
    flags = product_flags(_is_fast(fmt), False, batch_invariant)
    return dispatch.linear(Product(fmt, packed, x, operands, out_dtype, None, flags))


def mixture_flags(formats: Iterable[Format], batch_invariant: bool) -> int:
    return product_flags(all(map(_is_fast, formats)), False, batch_invariant)


def prepare_stacks(
    stacks: list[Weight], activation: str, max_rows: int, dtype: torch.dtype, batch_invariant: bool
) -> None:
    """Compiles the two products of a mixture. They overlap, and the first applies the gate."""
    first, second = stacks
    flags: dict[str, Any] = {"overlap": True, "batch_invariant": batch_invariant}
    flags["fast_accumulation"] = all(_is_fast(w._format) for w in stacks)
    gated = first._format.n > second._format.k
    prepare([first], max_rows, dtype, dtype, activation=activation, gated=gated, **flags)
    prepare([second], max_rows, dtype, dtype, **flags)


def prepare_products(
    weights: list[Weight], max_m: int, dtype: torch.dtype, batch_invariant: bool, compiled: bool
) -> None:
    """Compiles all that `multiply` can ask for. Parts of a compiled model stay eager."""
    groups: dict[tuple[torch.dtype, bool], list[Weight]] = {}
    for w in weights:
        fmt = w._format
        groups.setdefault((dtype, _is_fast(fmt)), []).append(w)
        if compiled and _has_plain_row_codes(fmt):
            groups.setdefault((TORCH_DTYPES[fmt.x_code_dtype], _is_fast(fmt)), []).append(w)
    for (x_dtype, fast), group in groups.items():
        prepare(
            group, max_m, x_dtype, dtype, fast_accumulation=fast, batch_invariant=batch_invariant
        )
