"""The library's element types, numbered as nmm_dtype numbers them."""

from typing import Any

import numpy as np

F32, F16, BF16, E4M3, I8, I4, U8, I32 = range(1, 9)

NAMES = {
    F32: "float32",
    F16: "float16",
    BF16: "bfloat16",
    E4M3: "float8_e4m3fn",
    I8: "int8",
    U8: "uint8",
    I32: "int32",
}
FLOATS = (F32, F16, BF16)
SCALE_DTYPES = (*FLOATS, U8)
"""The last is for the bytes of FP4's scales."""


def dtype_id(name: str, dtype: Any, allowed: tuple[int, ...] = FLOATS) -> int:
    """The id of a NumPy dtype, a torch dtype or a name, given as the argument `name`."""
    text = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    for candidate in allowed:
        if NAMES[candidate] == text:
            return candidate
    raise TypeError(f"{name} is {text}; it must be one of {', '.join(NAMES[i] for i in allowed)}")
