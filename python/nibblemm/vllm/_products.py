"""The products that a server makes, and their kernels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nibblemm._dtypes import E4M3, I8
from nibblemm._format import OF_X, Format
from nibblemm._linear import product_flags
from nibblemm._prepare import prepare
from nibblemm._product import Product
from nibblemm._quantize_x import quantize_x_flags, takes, x_code_dtype
from nibblemm._torch import dispatch
from nibblemm._torch.places import DTYPE_IDS, TORCH_DTYPES
from nibblemm._weight import Weight
from nibblemm.vllm._options import ProductOptions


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


def quantize_x_of(formats: Iterable[Format], options: ProductOptions) -> str | None:
    """For products that share their flags."""
    flags = quantize_x_flags(options.quantize_x)
    return options.quantize_x if all(takes(fmt, flags) for fmt in formats) else None


def _is_fast(formats: Sequence[Format], options: ProductOptions) -> bool:
    """vLLM's own kernels for fp8 keep their sums in the tensor core, too."""
    is_fp8 = all(fmt.scheme in ("fp8", "fp8-s24") for fmt in formats)
    return is_fp8 or quantize_x_of(formats, options) == "fp8"


def flags_of(formats: Sequence[Format], options: ProductOptions) -> int:
    flags = product_flags(_is_fast(formats, options), False, options.batch_invariant)
    return flags | quantize_x_flags(quantize_x_of(formats, options), options.min_rows)


def _rounds_in_graph(fmt: Format, flags: int) -> bool:
    return _has_plain_row_codes(fmt) and x_code_dtype(fmt, flags) == fmt.x_code_dtype


def multiply(x: Tensor, fmt: Format, packed: Tensor, bias: Tensor | None, flags: int) -> Tensor:
    operands, out_dtype = {"bias": bias}, 0
    if torch.compiler.is_compiling() and _rounds_in_graph(fmt, flags):
        out_dtype = DTYPE_IDS[x.dtype]
        x, operands["x_scales"] = _row_codes(x, fmt.x_code_dtype)
    return dispatch.linear(Product(fmt, packed, x, operands, out_dtype, None, flags))


def _ways(
    formats: Sequence[Format], max_rows: int, options: ProductOptions
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each set of `prepare`'s options that `flags_of` can stand for, with its most rows."""
    fast = _is_fast(formats, options)
    shared = {"fast_accumulation": fast, "batch_invariant": options.batch_invariant}
    if quantize_x := quantize_x_of(formats, options):
        yield max_rows, shared | {"quantize_x": quantize_x}
        max_rows = min(max_rows, options.min_rows * max(formats[0].experts, 1))
        shared["fast_accumulation"] = False
    if max_rows:
        yield max_rows, shared


def prepare_stacks(
    stacks: list[Weight],
    activation: str,
    max_rows: int,
    dtype: torch.dtype,
    options: ProductOptions,
) -> None:
    """Compiles the two products of a mixture. They overlap, and the first applies the gate."""
    first, second = stacks
    gate: dict[str, Any] = {"activation": activation, "gated": first._format.n > second._format.k}
    for rows, way in _ways([w._format for w in stacks], max_rows, options):
        prepare([first], rows, dtype, dtype, overlap=True, **gate, **way)
        prepare([second], rows, dtype, dtype, overlap=True, **way)


def prepare_products(
    weights: list[tuple[Weight, str | None]],
    max_m: int,
    dtype: torch.dtype,
    options: ProductOptions,
    compiled: bool,
) -> None:
    """Compiles all that `multiply` can ask for, of each weight with its gate's activation. Parts
    of a compiled model stay eager."""
    groups: dict[tuple[torch.dtype, int, str | None], list[Weight]] = {}
    for w, gate in weights:
        fmt, flags = w._format, flags_of([w._format], options)
        groups.setdefault((dtype, flags, gate), []).append(w)
        if compiled and _rounds_in_graph(fmt, flags):
            groups.setdefault((TORCH_DTYPES[fmt.x_code_dtype], flags, gate), []).append(w)
    for (x_dtype, _, gate), group in groups.items():
        for rows, way in _ways([group[0]._format], max_m, options):
            prepare(group, rows, x_dtype, dtype, activation=gate, gated=bool(gate), **way)
