"""Writing weights in compressed-tensors' layouts, with their codes unchanged."""

from typing import Any

import torch
from torch import Tensor

from nibblemm._format import OF_X, Format
from nibblemm._weight import Weight
from nibblemm.checkpoints._parts import ceil_div, scheme_group
from nibblemm.checkpoints.compressed_tensors import FAMILIES

_VERSION = "0.18.0"
"""The first to pack 3 bits with none to spare."""
_KINDS = {family: kinds for kinds, family in FAMILIES.items()} | {"mxfp4": ("float4", None)}


def _arguments(kind: str, strategy: str, **more: Any) -> dict[str, Any]:
    typed = {"type": kind[:-1], "num_bits": int(kind[-1]), "strategy": strategy}
    return typed | {"symmetric": True, "dynamic": False} | more


def _group_size(fmt: Format) -> int:
    """It has no short last group, so ours are cut into ones that divide K."""
    if fmt.k % 32:
        raise ValueError(f"compressed-tensors needs whole groups, but K is {fmt.k}")
    return min(fmt.group, scheme_group(fmt.k))


def describe(fmt: Format) -> dict[str, Any]:
    """The config group for a format, less its targets."""
    family = fmt.scheme.partition("-")[0]
    if family == "nvfp4":
        raise ValueError("compressed-tensors' nvfp4 has one scale a tensor, and ours has one a row")
    if family not in _KINDS or fmt.hadamard or fmt.is_sparse or fmt.members.keys() & set(OF_X):
        raise ValueError(
            f"compressed-tensors has no {fmt.scheme}. It has the integer and FP8 schemes, without "
            "-hN or -s24, and mxfp4"
        )
    of_w, of_x = _KINDS[family]
    weights = _arguments(str(of_w), "channel", symmetric="zeros" not in fmt.members)
    inputs = _arguments(of_x, "token", dynamic=True) if of_x else None
    layout = f"{weights['type']}-quantized" if of_x or of_w == "float8" else "pack-quantized"
    if fmt.scheme == "fp8-b128":
        if fmt.k % 128:
            raise ValueError(f"compressed-tensors needs whole blocks of X, but K is {fmt.k}")
        weights |= {"strategy": "block", "block_structure": [128, 128]}
        inputs = _arguments("float8", "group", dynamic=True, group_size=128)
    elif fmt.group:
        weights |= {"strategy": "group", "group_size": _group_size(fmt)}
    if family == "mxfp4":
        layout, weights["scale_dtype"] = "mxfp4-pack-quantized", "torch.uint8"
    return {"format": layout, "weights": weights, "input_activations": inputs}


def _words(codes: Tensor, bits: int) -> Tensor:
    """Each row as a stream of bits, lowest first, in int32 words."""
    count = ceil_div(codes.shape[1] * bits, 32)
    octets = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 32)).unflatten(1, (-1, 8))
    joined = sum((octets[..., i].long() << bits * i for i in range(1, 8)), octets[..., 0].long())
    data = joined[..., None].view(torch.uint8)[..., :bits].flatten(1)
    return data.contiguous().view(torch.int32)[:, :count].contiguous()


def write(w: Weight) -> dict[str, Tensor]:
    """A layer's tensors, by their names after the layer's."""
    fmt, codes, scales, zeros = w._format, w.codes(), w.scales(), w.zeros()
    group = describe(fmt)
    bits = group["weights"]["num_bits"]
    if size := group["weights"].get("group_size"):
        source = torch.arange(0, fmt.k, size, device=codes.device) // fmt.group
        scales, zeros = scales[:, source], None if zeros is None else zeros[:, source]
    tensors = {"weight_scale": scales.contiguous()}
    match group["format"]:
        case "float-quantized":
            tensors["weight"] = codes.view(torch.float8_e4m3fn)
        case "int-quantized":
            tensors["weight"] = (codes - (1 << bits - 1)).view(torch.int8)
        case "pack-quantized":
            tensors |= {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(w.shape)}
        case _:
            tensors["weight_packed"] = _words(codes, bits).view(torch.uint8)
    if zeros is not None:
        tensors["weight_zero_point"] = _words(zeros.T, bits).T.contiguous()
    return tensors


def config_of(groups: list[dict[str, Any]], ignored: list[str]) -> dict[str, Any]:
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "version": _VERSION,
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored,
    }
