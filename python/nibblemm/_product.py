"""The one record of a product, and the shapes that its operands must have."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nibblemm import _native
from nibblemm._dtypes import E4M3, I4, I8, U8
from nibblemm._format import Format
from nibblemm._gate import output_cols
from nibblemm._place import Array


class Product(NamedTuple):
    fmt: Format
    packed: Array
    x: Array
    operands: Mapping[str, Array | None]
    """The others, by their names in `RULES`. None stands for one that is absent."""
    out_dtype: int = 0
    """0 for the default."""
    config: str | None = None
    flags: int = 0


class Rule(NamedTuple):
    """A row of the library's table of operands."""

    role: int
    flag: int
    """That a plan needs for it; 0 if none does."""
    follows_x: bool
    """It has a row for each row of X."""


RULES = {name: Rule(*rule) for name, rule in _native.OPERAND_RULES.items()}


def operand_flags(names: Iterable[str]) -> int:
    flags = 0
    for name in [names] if isinstance(names, str) else names:
        if name not in RULES:
            raise ValueError(f"operands holds {name!r}; each must be one of {', '.join(RULES)}")
        flags |= RULES[name].flag
    return flags


def check_columns(fmt: Format, x: Array, holds_bytes: bool) -> None:
    """`holds_bytes`: X is uint8, which under w4a4 means two codes to a byte."""
    pairs = holds_bytes and fmt.x_code_dtype == I4
    wanted = (fmt.k + 1) // 2 if pairs else fmt.k
    if not x.ndim or x.shape[-1] != wanted:
        rule = f"{wanted} bytes, for K = {fmt.k} int4 codes" if pairs else f"K = {fmt.k}"
        raise ValueError(f"x has the shape {tuple(x.shape)}; its last axis must be {rule}")


def activation_layout(fmt: Format, pack: bool) -> tuple[int, int]:
    """The dtype and the length of a row of quantized activations."""
    if not fmt.x_code_dtype:
        raise ValueError(f"w is {fmt.scheme}, which does not quantize activations")
    if pack and fmt.x_code_dtype != I4:
        raise ValueError(f"pack is for int4 activations, but w is {fmt.scheme}")
    if pack:
        return U8, (fmt.k + 1) // 2
    return E4M3 if fmt.x_code_dtype == E4M3 else I8, fmt.k


def check_rows(product: Product, name: str, array: Array) -> Array:
    """An operand that follows X, with an axis for its columns."""
    fmt, rows, shape = product.fmt, tuple(product.x.shape[:-1]), tuple(array.shape)
    cols = max(fmt.x_scale_cols, 1) if name == "x_scales" else output_cols(fmt, product.flags)
    if name == "x_scales" and cols == 1 and shape == rows:
        return array[..., None]
    if shape != (*rows, cols):
        raise ValueError(f"{name} has the shape {shape}; it must be {(*rows, cols)}")
    return array
