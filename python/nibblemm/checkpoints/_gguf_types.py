"""The blocks of GGUF's quantized types, as weights with the same codes."""

import numpy as np
from numpy.typing import NDArray

from nibblemm._weight import Weight

SCHEMES = {"Q4_0": "w4a16-g32", "Q8_0": "w8a16-g32", "IQ4_NL": "lut4-g32"}
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_BLOCK = 32


def decode(kind: str, rows: NDArray[np.uint8], k: int) -> Weight:
    """The weight [N, k] whose rows have these bytes, in the type named `kind`."""
    if kind not in SCHEMES:
        raise ValueError(f"its type is {kind}; supported: {', '.join(SCHEMES)}")
    blocks = rows.reshape(len(rows), k // _BLOCK, -1)
    scales, data = blocks[..., :2].copy().view("<f2")[..., 0], blocks[..., 2:]
    codes = data ^ 0x80 if kind == "Q8_0" else np.concatenate([data & 15, data >> 4], -1)
    table = _IQ4_NL if kind == "IQ4_NL" else None
    return Weight.from_codes(codes.reshape(-1, k), scales, SCHEMES[kind], table=table)
