"""What the readers share: checked tensors, bit streams, and groups of any size."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nibblemm._files import blaming
from nibblemm._weight import Weight, stack

Tensors: TypeAlias = Mapping[str, Tensor]
Config: TypeAlias = Mapping[str, Any]
Name: TypeAlias = str | tuple[str, ...]
"""A layer's name, or all those that it has had."""

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_GROUPS = (256, 128, 64, 32)
_REQUIRED: Any = object()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def names_in(name: Name) -> tuple[str, ...]:
    return (name,) if isinstance(name, str) else name


def setting(config: Config, key: str, allowed: tuple[Any, ...], default: Any = _REQUIRED) -> Any:
    """A config's value, which must be one of `allowed`. Text is compared in lower case."""
    value = config.get(key)
    if value is None and default is _REQUIRED:
        raise ValueError(f"the config has no {key}")
    value = default if value is None else value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise ValueError(f"{key} is {value!r}; supported: {', '.join(map(repr, allowed))}")
    return allowed[allowed.index(value)]


def refuse_if_set(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise ValueError(f"the config sets {key}, which is not supported")


def group_size(size: Any, k: int) -> int:
    """-1 stands for a whole row."""
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise ValueError(f"the group size is {size!r}; it must be positive, or -1")
    return k if size == -1 else size


def scheme_group(group: int) -> int:
    """The largest group of a scheme's that divides `group`."""
    size = next((size for size in _GROUPS if group % size == 0), None)
    if size is None:
        raise ValueError(f"the group size is {group}; it must be a multiple of {_GROUPS[-1]}")
    return size


def check_group(size: Any) -> None:
    scheme_group(group_size(size, _GROUPS[0]))


def take(
    tensors: Tensors, name: str, dtypes: torch.dtype | tuple[torch.dtype, ...], *shape: int | None
) -> Tensor:
    """None in `shape` allows any size but 0."""
    if name not in tensors:
        raise ValueError(f"the tensor {name} is missing")
    tensor = tensors[name]
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch tensor")
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if shape == (1,) and tensor.numel() == 1:
        tensor = tensor.reshape(1)
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or any(got != want if want else not got for got, want in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has the shape {list(tensor.shape)}; it must be [{wanted}]")
    return tensor.detach()


def fields(words: Tensor, bits: int, per_word: int) -> Tensor:
    """Each integer's low fields as uint8, lowest first, along the last axis."""
    mask = (1 << bits) - 1
    return torch.stack([(words >> bits * i).byte() & mask for i in range(per_word)], -1).flatten(-2)


def bit_stream(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values in each row of int32 words, lowest bit first, as uint8."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits != 3:
        return fields(data, bits, 8 // bits)[:, :count]
    padded = torch.nn.functional.pad(data, (0, -data.shape[1] % 3))
    low, middle, high = (part.int() for part in padded.unflatten(1, (-1, 3)).unbind(2))
    return fields(low | middle << 8 | high << 16, 3, 8)[:, :count]


def _order_of(g_idx: Tensor, group: int) -> Tensor | None:
    """The permutation that puts each group's columns side by side, unless they are already."""
    in_order = torch.arange(len(g_idx), dtype=g_idx.dtype, device=g_idx.device) // group
    if torch.equal(g_idx, in_order):
        return None
    ordered, perm = g_idx.sort(stable=True)
    if not torch.equal(ordered, in_order):
        raise ValueError(f"g_idx does not put {group} columns in each group")
    return perm


def grouped(
    family: str,
    codes: Tensor,
    scales: Tensor,
    group: int,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    **members: Any,
) -> Weight:
    """A weight from `codes` [N, K], with `scales` and `zeros` for each `group` columns.

    Groups that no scheme has are cut into smaller ones. Zeros in the middle of the range, which a
    scheme without -zp implies, are dropped.
    """
    k, suffixes = codes.shape[1], ""
    if g_idx is not None and (perm := _order_of(g_idx, group)) is not None:
        codes, members["perm"] = codes[:, perm], perm
    if group < k:
        size = scheme_group(group)
        source = torch.arange(0, k, size, device=codes.device) // group
        scales, zeros = scales[:, source], None if zeros is None else zeros[:, source]
        suffixes = f"-g{size}"
    if zeros is not None and (zeros == 1 << int(family[1]) - 1).all():
        zeros = None
    scheme = family + suffixes + ("" if zeros is None else "-zp")
    return Weight.from_codes(codes, scales, scheme, zeros, **members)


def experts(
    matrix: Callable[[Tensor, Tensor], Weight], codes: Tensor, scales: Tensor, interleaved: bool
) -> Weight:
    """A stack from `codes` and `scales` [E, N, ...]. `matrix` makes one expert of its share."""
    if interleaved and codes.shape[1] % 2:
        raise ValueError(f"it has {codes.shape[1]} rows, but gate and up must have as many each")

    def rows(values: Tensor) -> Tensor:
        return (torch.cat([values[::2], values[1::2]]) if interleaved else values).contiguous()

    def expert(e: int) -> Weight:
        with blaming(f"expert {e}"):
            return matrix(rows(codes[e]), rows(scales[e]))

    return stack(map(expert, range(len(codes))))
