"""The flags of `quantize_x`.

Above the library's own 32 bits, they may hold the fewest rows to which they apply. The choice is
then made when a product runs, so one compiled graph serves every batch.
"""

import operator

from nibblemm import _native
from nibblemm._dtypes import E4M3, F32, I8
from nibblemm._format import Format
from nibblemm._place import NUMPY

_FLAGS = {"int8": _native.FEATURES["int8_x"], "fp8": _native.FEATURES["fp8_x"]}
MIN_ROWS = 96
"""From which a GPU's 8-bit multipliers should make up for quantizing X."""
_ROWS_BIT = 32
_EITHER = sum(_FLAGS.values())
_OWN_BITS = (1 << _ROWS_BIT) - 1


def quantize_x_flags(quantize_x: str | None, min_rows: int = 0) -> int:
    if quantize_x is not None and (not isinstance(quantize_x, str) or quantize_x not in _FLAGS):
        raise ValueError(f"quantize_x is {quantize_x!r}; it must be 'int8', 'fp8' or None")
    min_rows = operator.index(min_rows)
    if not 0 <= min_rows < 1 << 31:
        raise ValueError(f"min_rows is {min_rows}; it must be from 0 to 2^31 - 1")
    return _FLAGS[quantize_x] | min_rows << _ROWS_BIT if quantize_x else 0


def flags_at(fmt: Format, flags: int, rows: int) -> int:
    """The library's flags for a product. A stack counts the mean rows of an expert."""
    least = (flags >> _ROWS_BIT) * max(fmt.experts, 1)
    flags &= _OWN_BITS
    return flags if rows >= least else flags & ~(_EITHER | _native.FAST_ACCUMULATION)


def x_code_dtype(fmt: Format, flags: int) -> int:
    """0 if X stays floating point."""
    return I8 if flags & _FLAGS["int8"] else E4M3 if flags & _FLAGS["fp8"] else fmt.x_code_dtype


def takes(fmt: Format, flags: int) -> bool:
    return not flags & _EITHER & ~fmt.quantize_x_flags


def refusal_of(fmt: Format, flags: int) -> str | None:
    """Why the format cannot take these flags; None if it can."""
    try:
        _native.list_configs(NUMPY.context, fmt.raw, F32, 1, flags & _OWN_BITS)
    except ValueError as refusal:
        return str(refusal)
    return None
