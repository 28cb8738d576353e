"""compressed-tensors' integer, FP8 and FP4 layouts, as llm-compressor writes them."""

import contextlib
import re
from collections.abc import Iterable

import torch
from torch import Tensor

from nibblemm._weight import Weight, as_sparse
from nibblemm.checkpoints import _compressed_fp4, _parts
from nibblemm.checkpoints._parts import (
    FLOATS,
    Config,
    Name,
    Tensors,
    ceil_div,
    names_in,
    setting,
    take,
)

MEMBERS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
    "input_scale",
    "input_zero_point",
    *_compressed_fp4.MEMBERS,
)

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_INTEGERS = (torch.int32, torch.int64)
# By the type and the bits of the weights, then of the activations.
FAMILIES: dict[tuple[str | None, str | None], str] = {
    **{(f"int{bits}", None): f"w{bits}a16" for bits in (2, 3, 4, 8)},
    ("int4", "int4"): "w4a4",
    ("int4", "int8"): "w4a8",
    ("int8", "int8"): "w8a8",
    ("float8", None): "fp8a16",
    ("float8", "float8"): "fp8",
}


def _matches(name: str, targets: Iterable[str]) -> list[tuple[int, str]]:
    """The targets that a linear layer meets, each with its rank: names, patterns, then classes."""
    found = []
    for target in targets:
        if target.startswith("re:") and re.match(target[3:], name):
            found.append((1, target))
        elif target in (name, "Linear"):
            found.append((0 if target == name else 2, target))
    return found


def _group_of(config: Config, name: Name) -> Config:
    names = names_in(name)
    if name and all(_matches(each, config.get("ignore") or ()) for each in names):
        raise ValueError("it is quantized, but the config ignores it")
    groups = [group for group in (config.get("config_groups") or {}).values() if group["weights"]]
    if not name and len(groups) != 1:
        raise ValueError(f"the config has {len(groups)} groups: give the layer's name")
    by_rank = {
        rank: group
        for group in groups
        for each in names
        for rank in _matches(each, group["targets"])
    }
    if name and not by_rank:
        raise ValueError("it is quantized, but no group of the config targets it")
    return by_rank[min(by_rank)] if name else groups[0]


def _kind(arguments: Config) -> str | None:
    return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}" if arguments else None


def _has_spare_bits(config: Config, words: int, k: int) -> bool:
    """Before 0.18, a word held ten 3-bit values and two spare bits."""
    if ceil_div(k, 10) != ceil_div(3 * k, 32):
        return words == ceil_div(k, 10)
    version = re.match(r"(\d+)\.(\d+)", str(config.get("version")))
    if version is None:
        raise ValueError(f"at 3 bits and K = {k} two layouts fit, and the config has no version")
    return (int(version[1]), int(version[2])) < (0, 18)


def _unpack(words: Tensor, name: str, bits: int, count: int, has_spare_bits: bool) -> Tensor:
    wanted = ceil_div(count, 10) if has_spare_bits else ceil_div(count * bits, 32)
    if words.shape[1] != wanted:
        raise ValueError(f"{name} has {words.shape[1]} words for {count} values, not {wanted}")
    if has_spare_bits:
        return _parts.fields(words, 3, 10)[:, :count]
    return _parts.bit_stream(words, bits, count)


def _offset(values: Tensor, bits: int) -> Tensor:
    """From signed values to codes."""
    return values.view(torch.uint8) + (1 << bits - 1)


def _block(weights: Config, n: int, k: int) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    strategy = setting(weights, "strategy", ("tensor", "channel", "group", "block"))
    if strategy == "block":
        rows, cols = weights["block_structure"]
        return _parts.group_size(rows, n), _parts.group_size(cols, k)
    if strategy == "group":
        return 1, _parts.group_size(weights.get("group_size"), k)
    return n if strategy == "tensor" else 1, k


def _check_all_zero(tensors: Tensors, name: str) -> None:
    if name in tensors and tensors[name].float().any():
        raise ValueError(f"{name} is not zero, but the config says symmetric")


def _is_static(inputs: Config) -> bool:
    if not inputs.get("symmetric", True):
        raise ValueError("asymmetric activations are not supported")
    strategy, is_dynamic = inputs.get("strategy"), inputs.get("dynamic", False)
    if (strategy, is_dynamic) not in (("tensor", False), ("token", True)):
        raise ValueError(
            f"activations by {strategy} with dynamic={is_dynamic} are not supported for these "
            "weights; they must be dynamic by token, or static by tensor"
        )
    return not is_dynamic


def _x_scale(tensors: Tensors, inputs: Config) -> Tensor | None:
    """The stored scale of static activations."""
    if not inputs:
        return None
    is_static = _is_static(inputs)
    _check_all_zero(tensors, "input_zero_point")
    return take(tensors, "input_scale", FLOATS, 1) if is_static else None


def _is_w4afp8(group: Config) -> bool:
    inputs = group.get("input_activations") or {}
    return (_kind(group["weights"]), _kind(inputs)) == ("int4", "float8") and not _is_static(inputs)


def wants_fp8_x(config: Config) -> bool:
    """Not if some layer that could take it was made for another X."""
    groups = (group for group in (config.get("config_groups") or {}).values() if group["weights"])
    narrow = [group for group in groups if group["weights"].get("num_bits", 8) < 8]
    with contextlib.suppress(ValueError):
        return bool(narrow) and all(map(_is_w4afp8, narrow))
    return False


def _describe(config: Config, name: Name) -> tuple[str, str, Config, Config]:
    """A layer's layout and family, and the arguments of its weights and of its activations."""
    _parts.refuse_if_set(config, "transform_config")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("sparse storage is not supported")
    group = _group_of(config, name)
    _parts.refuse_if_set(group, "output_activations")
    layout = setting(group, "format", (*_FORMATS, *_compressed_fp4.SCHEMES), config.get("format"))
    weights, inputs = group["weights"], group.get("input_activations") or {}
    if scheme := _compressed_fp4.SCHEMES.get(layout):
        _compressed_fp4.check(scheme, weights)
        return layout, scheme, weights, {}
    if _is_w4afp8(group):
        inputs = {}
    if (family := FAMILIES.get((_kind(weights), _kind(inputs)))) is None:
        activations = _kind(inputs) or "floating-point"
        raise ValueError(f"{_kind(weights)} weights with {activations} activations are unsupported")
    if not weights.get("symmetric", True) and (inputs or family.startswith("fp8")):
        raise ValueError(f"asymmetric weights are not supported under {family}")
    return layout, family, weights, inputs


def _is_block_fp8(family: str, block: tuple[int, int], inputs: Config) -> bool:
    if family != "fp8" or (*block, inputs.get("group_size")) != (128, 128, 128):
        return False
    setting(inputs, "dynamic", (True,))
    setting(inputs, "symmetric", (True,), True)
    return True


def _check_groups(family: str, cols: int, inputs: Config) -> None:
    if inputs and family != "w4a8":
        raise ValueError(f"{family} has one scale a row, but the layer has groups of {cols}")
    _parts.check_group(cols)


def check(config: Config, name: Name = "") -> None:
    layout, family, weights, inputs = _describe(config, name)
    if layout in _compressed_fp4.SCHEMES:
        return
    rows, cols = _block(weights, -1, -1)
    if _is_block_fp8(family, (rows, cols), inputs):
        return
    if cols != -1:
        _check_groups(family, cols, inputs)
    if inputs:
        _is_static(inputs)


def _read_dense(tensors: Tensors, config: Config, name: Name) -> Weight:
    layout, family, weights, inputs = _describe(config, name)
    if layout in _compressed_fp4.SCHEMES:
        return _compressed_fp4.read(tensors, family)
    bits, is_fp8 = weights.get("num_bits", 8), family.startswith("fp8")

    has_spare_bits = False
    if layout == "pack-quantized":
        n, k = take(tensors, "weight_shape", _INTEGERS, 2).tolist()
        words = take(tensors, "weight_packed", torch.int32, n, None)
        has_spare_bits = bits == 3 and _has_spare_bits(config, words.shape[1], k)
        codes = _unpack(words, "weight_packed", bits, k, has_spare_bits)
    else:
        stored = take(tensors, "weight", torch.float8_e4m3fn if is_fp8 else torch.int8, None, None)
        codes, (n, k) = stored.view(torch.uint8) if is_fp8 else _offset(stored, bits), stored.shape

    rows, cols = _block(weights, n, k)
    shape = (1,) if (rows, cols) == (n, k) else (ceil_div(n, rows), ceil_div(k, cols))
    scales = take(tensors, "weight_scale", FLOATS, *shape)
    zeros = None
    if weights.get("symmetric", True):
        _check_all_zero(tensors, "weight_zero_point")
    elif layout == "pack-quantized" and weights["strategy"] in ("group", "channel"):
        words = take(tensors, "weight_zero_point", torch.int32, None, ceil_div(k, cols)).T
        zeros = _unpack(words, "weight_zero_point", bits, n, has_spare_bits).T
    else:
        zeros = _offset(take(tensors, "weight_zero_point", torch.int8, *shape), bits)

    if _is_block_fp8(family, (rows, cols), inputs):
        return Weight.from_codes(codes, scales.reshape(ceil_div(n, rows), -1), "fp8-b128")
    if cols < k:
        _check_groups(family, cols, inputs)

    def by_row(values: Tensor) -> Tensor:
        return values.reshape(ceil_div(n, rows), -1)[torch.arange(n, device=values.device) // rows]

    g_idx = None
    if weights.get("actorder") in ("group", "dynamic", True) or "weight_g_idx" in tensors:
        g_idx = take(tensors, "weight_g_idx", _INTEGERS, k)
        g_idx = None if (g_idx == -1).all() else g_idx  # never calibrated
    zeros = None if zeros is None else by_row(zeros)
    x_scale = _x_scale(tensors, inputs)
    return _parts.grouped(family, codes, by_row(scales), cols, zeros, g_idx, x_scale=x_scale)


def read(tensors: Tensors, config: Config, name: Name = "") -> Weight:
    """Gives the scheme that the config describes, with its rounding of activations. Where that says
    2:4, it gets `-s24` if it can: act-order, for one, breaks up the fours."""
    weight, sparsity = _read_dense(tensors, config, name), config.get("sparsity_config") or {}
    if sparsity.get("sparsity_structure") == "2:4":
        with contextlib.suppress(ValueError):
            return as_sparse(weight)
    return weight
