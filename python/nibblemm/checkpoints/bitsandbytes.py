"""bitsandbytes' NF4 and FP4, nested or not, and LLM.int8's weights."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from nibblemm._weight import Weight, is_fixed_table
from nibblemm.checkpoints import _parts
from nibblemm.checkpoints._parts import FLOATS, Config, Name, Tensors, ceil_div, take

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_OF_INT8 = ("SCB", "weight_format")
MEMBERS = (
    "weight",
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    *_STATES,
    *_OF_INT8,
)


def _state(tensors: Tensors) -> dict[str, Any]:
    key = next((key for key in _STATES if key in tensors), _STATES[0])
    text = bytes(take(tensors, key, torch.uint8, None).tolist())
    try:
        state = json.loads(text)
        n, k = state["shape"]
        sizes = (n, k, state["blocksize"], state.get("nested_blocksize", 1))
        if all(isinstance(size, int) and size > 0 for size in sizes):
            return state
    except (ValueError, TypeError, KeyError):
        pass
    raise ValueError(f"{key} does not give a matrix's shape and block size: {text[:200]!r}")


def _scales(tensors: Tensors, state: Config, blocks: int) -> Tensor:
    if "nested_blocksize" not in state:
        return take(tensors, "weight.absmax", FLOATS, blocks).float()
    size = state["nested_blocksize"]
    codes = take(tensors, "weight.absmax", torch.uint8, blocks)
    values = take(tensors, "weight.nested_quant_map", FLOATS, 256).float()
    scales = take(tensors, "weight.nested_absmax", FLOATS, ceil_div(blocks, size)).float()
    owners = torch.arange(blocks, device=codes.device) // size
    return values[codes.long()] * scales[owners] + state["nested_offset"]


def _read_int8(tensors: Tensors) -> Weight:
    """`SCB` is each row's largest magnitude."""
    if "weight_format" in tensors and take(tensors, "weight_format", torch.uint8, 1).any():
        raise ValueError("weight_format is not 0, so the codes lie in tiles for one kind of GPU")
    values = take(tensors, "weight", torch.int8, None, None)
    scales = take(tensors, "SCB", FLOATS, len(values)).float() / 127
    return Weight.from_codes(values.view(torch.uint8) ^ 0x80, scales, "w8a16")


def read(tensors: Tensors, config: Config | None = None, name: Name = "") -> Weight:
    """Gives `nf4`, `lut4` for FP4, or `w8a16`, with float32 scales. It needs no `config`."""
    if tensors.keys() & _OF_INT8:
        return _read_int8(tensors)
    state = _state(tensors)
    (n, k), block = state["shape"], state["blocksize"]
    # Blocks run on from row to row. Pieces of this size lie in one row and in one block.
    group = math.gcd(k, block)
    if group != k and group % 32:
        raise ValueError(f"its blocks of {block} cross rows, and K is {k}, no multiple of 32")
    # quant_storage may label the bytes as any type.
    stored = take(tensors, "weight", (torch.uint8, torch.int8, *FLOATS), None, 1)
    data = stored.contiguous().flatten().view(torch.uint8)
    if 2 * len(data) != n * k:
        raise ValueError(f"weight has {len(data)} bytes; a matrix of {n}x{k} has {n * k // 2}")
    codes = torch.stack([data >> 4, data & 15], -1).view(n, k)
    by_block = _scales(tensors, state, ceil_div(n * k, block))
    scales = by_block[torch.arange(0, n * k, group, device=data.device) // block].view(n, -1)
    table = take(tensors, "weight.quant_map", FLOATS, 16).float()
    family = "nf4" if is_fixed_table("nf4", table) else "lut4"
    return _parts.grouped(family, codes, scales, group, table=table)
