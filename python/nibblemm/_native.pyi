from typing import Any, TypeAlias

# address, dtype, rows, cols, row stride, column stride, and the array that owns the memory
_Array: TypeAlias = tuple[int, int, int, int, int, int, Any]
# an nmm_format's bytes, and the packed bytes
_Weight: TypeAlias = tuple[bytes, _Array]
# codes, scales, zeros, table, perm, x_scale, row_scales, smoothing, super_scales, byte_codes;
# for pack, unchecked
_Plain: TypeAlias = tuple[_Array | bool | None, ...]
# table, perm, x_scale, smoothing, importance, search
_Options: TypeAlias = tuple[_Array | bool | None, ...]
# context, stream, weight, x, y, the other operands with their roles, config, flags
_Call: TypeAlias = tuple[
    int, int, _Weight, _Array, _Array, list[tuple[int, _Array | None]], str | None, int
]

VERSION: str
PACKED_VERSION: int
FAST_ACCUMULATION: int
OVERLAP: int
ALIGNED_X: int
BATCH_INVARIANT: int
MEASURE: int
EXHAUSTIVE: int
# by tag: the flag
FEATURES: dict[str, int]
# by name: role, flag, and whether it has a row for each of X
OPERAND_RULES: dict[str, tuple[int, int, bool]]

def open_context(device: str, /) -> int: ...
def open_draft(path: bytes, /) -> tuple[bytes, int]: ...
def close_draft(draft: bytes, commit: bool, /) -> None: ...
def describe_format(
    scheme: str,
    n: int,
    k: int,
    dense_dtype: int,
    scale_dtype: int,
    perm: bool,
    x_scale: bool,
    smoothing: bool,
    experts: int,
    /,
) -> tuple[bytes, str, int, int, int, int, int, int, tuple[tuple[int, int, int], ...]]: ...
def quantize(
    context: int, stream: int, dense: _Array, options: _Options, w: _Weight, /
) -> None: ...
def fit_table(
    context: int, stream: int, format: bytes, dense: _Array, options: _Options, table: _Array, /
) -> None: ...
def pack(context: int, stream: int, plain: _Plain, w: _Weight, /) -> None: ...
def unpack(context: int, stream: int, w: _Weight, plain: _Plain, /) -> None: ...
def dequantize(context: int, stream: int, w: _Weight, dense: _Array, /) -> None: ...
def round_columns(context: int, stream: int, weight: _Weight, /, *arrays: _Array) -> None: ...
def concat(context: int, stream: int, parts: list[_Weight], joined: _Weight, /) -> None: ...
def quantize_activations(
    context: int, stream: int, w: _Weight, x: _Array, codes: _Array, scales: _Array, /
) -> None: ...
def linear(call: _Call, workspace: _Array | None, /) -> int: ...
def list_configs(context: int, format: bytes, x_dtype: int, m: int, flags: int, /) -> list[str]: ...
def estimate_time(context: int, format: bytes, m: int, /) -> float: ...
def set_demand(effort: int, seconds: float, /) -> None: ...
def moe(
    context: int,
    stream: int,
    gate_up: _Weight,
    down: _Weight,
    x: _Array,
    y: _Array,
    ids: _Array,
    weights: _Array,
    gate_up_bias: _Array | None,
    down_bias: _Array | None,
    formula: tuple[int, float, float, float, bool],
    flags: int,
    workspace: _Array | None,
    /,
) -> int: ...
def prepare(
    context: int, format: bytes, x_dtype: int, y_dtype: int, min_m: int, max_m: int, flags: int, /
) -> None: ...
def tune(
    context: int,
    stream: int,
    format: bytes,
    x_dtype: int,
    y_dtype: int,
    m: int,
    flags: int,
    effort: int,
    seconds: float,
    /,
) -> str: ...
