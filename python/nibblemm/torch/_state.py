"""A layer's weight in a state_dict: the members of the plain form, and a label under `weight`.

The label is the format version and the format, as ASCII bytes. It stops a layer of another scheme
from taking the codes, and its shape stops a dense layer from loading without its weight. A stack
of experts has its label under its own name, and its members below that, as in `down_proj.codes`.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm import _plain
from nibblemm._files import check_version, version_for
from nibblemm._format import Format, parse_key
from nibblemm._places import torch_place
from nibblemm._weight import Weight, from_plain
from nibblemm.torch._dense import layout_of
from nibblemm.torch._parameter import (
    QuantizedTensor,
    WeightTensor,
    format_of,
    storage_of,
    tensor_of,
)
from nibblemm.torch._storage import Storage


class WholeWeights(OrderedDict[str, Any]):
    """A destination for `state_dict` in which a layer leaves its Weight as it is, packed."""


def text_tensor(text: str, device: Any = "cpu") -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device=device)


def text_in(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode(errors="replace")


def member_key(prefix: str, name: str, member: str) -> str:
    """The key of a member of the parameter `name`."""
    return prefix + member if name == "weight" else f"{prefix}{name}.{member}"


def state_of(
    fmt: Format, packed: Tensor, prefix: str = "", name: str = "weight"
) -> dict[str, Tensor]:
    label = text_tensor(f"{version_for([fmt])} {fmt.key}", packed.device)
    members = _plain.unpack(fmt, packed).items()
    return {prefix + name: label} | {member_key(prefix, name, m): array for m, array in members}


def read_label(label: Any) -> Format:
    if not isinstance(label, Tensor) or label.dtype != torch.uint8 or label.ndim != 1:
        raise ValueError("it is not quantized, but the state has codes for it")
    if label.is_meta:
        raise ValueError("it is on the meta device, which holds no values")
    version, _, key = text_in(label).partition(" ")
    check_version(version)
    return parse_key(key)


def weight_from(
    state: Mapping[str, Tensor], prefix: str, device: Any = None, name: str = "weight"
) -> Weight:
    """Packs a parameter's entries on `device`, or else where its codes are."""
    fmt = read_label(state[prefix + name])
    keys = {member: member_key(prefix, name, member) for member in fmt.members}
    if missing := [key for key in keys.values() if key not in state]:
        raise ValueError(f"{missing[0]} is missing")
    plain = {member: state[key] for member, key in keys.items()}
    place = torch_place(plain["codes"].device if device is None else device)
    plain = {member: place.take(array.detach()) for member, array in plain.items()}
    weight = from_plain(fmt.scheme, fmt.n, fmt.k, plain)
    if weight.shape != fmt.shape:
        raise ValueError(f"{keys['codes']} is of {[*weight.shape]}, but its label is {fmt.key!r}")
    if weight._format.key != fmt.key:
        raise ValueError(f"{keys['scales']} was cast to {plain['scales'].dtype} from {fmt.key!r}")
    return weight


def turned_if_conv1d(layer: Any, dense: Tensor) -> Tensor:
    """Between a layer's weight and that of the dense layer in its place."""
    return dense.T if getattr(layer, "replaces_conv1d", False) else dense


def save_weight(layer: Any, name: str, destination: dict[str, Any], prefix: str) -> None:
    """Rewrites the entry that torch made for the weight. A dense one is its dense layer's."""
    key, weight = prefix + name, getattr(layer, name)
    if fmt := format_of(weight):
        if not isinstance(destination, WholeWeights):
            destination |= state_of(fmt, weight._packed, prefix, name)
        return
    dense = weight._packed if isinstance(weight, WeightTensor) else destination[key]
    destination[key] = turned_if_conv1d(layer, dense)


def _take_storage(
    layer: Any, name: str, state: dict[str, Any], prefix: str, device: Any
) -> Storage:
    """Removes the weight's members from `state`, if they suit the layer."""
    entry, held, layout = state[prefix + name], getattr(layer, name), layout_of(layer, name)
    if not isinstance(entry, Weight | Tensor):
        raise TypeError(f"it is a {type(entry).__name__}, not a tensor")
    if not isinstance(entry, Weight):
        if entry.is_floating_point() and member_key(prefix, name, "codes") not in state:
            dense = turned_if_conv1d(layer, entry).detach()
            if dense.shape != held.shape:
                raise ValueError(f"it is {[*dense.shape]}, but the layer is {[*held.shape]}")
            return Storage(None, dense.contiguous(), dense.dtype, layout)
        entry = weight_from(state, prefix, device, name)
    fmt, own = entry._format, format_of(held)
    if layout.turned(fmt.shape) != held.shape or (own and own.scheme != fmt.scheme):
        raise ValueError(
            f"it is {fmt.key!r}, but the layer is {own.key if own else [*held.shape]!r}"
        )
    for member in fmt.members:
        state.pop(member_key(prefix, name, member), None)
    bias = state.get(f"{prefix}bias", held)
    return storage_of(entry, getattr(entry, "dtype", bias.dtype), layout)


def differ(first: Storage, second: Storage) -> bool:
    keys = {storage.format and storage.format.key for storage in (first, second)}
    return len(keys) > 1 or not torch.equal(first.values, second.values.to(first.values))


def load_weight(
    layer: Any, name: str, state: dict[str, Any], prefix: str, assign: bool, load: object
) -> None:
    """Loads a layer's weight, and removes its members from `state`.

    load: one object for all the layers of a call of `load_state_dict`.
    """
    held, entry = getattr(layer, name), state[prefix + name]
    if held.is_meta and not assign:
        raise ValueError("the layer is on the meta device: pass assign=True")
    stored = _take_storage(layer, name, state, prefix, None if assign else held.device)
    is_ours = isinstance(held, WeightTensor)
    # A tied layer has loaded other values, which these must not overwrite.
    must_untie = is_ours and vars(held).get("_load") is load and differ(held._storage, stored)
    if is_ours and not stored.format:
        stored = held._storage.made_dense(stored.values)
    is_ready = isinstance(entry, QuantizedTensor) and entry._storage.layout == stored.layout
    if assign and is_ready and isinstance(entry, nn.Parameter):
        setattr(layer, name, entry)
    elif assign or must_untie or (stored.format and not is_ours):
        like = stored if assign else held
        own = stored.moved(stored.values.device if assign else held.device, like.dtype)
        tensor = tensor_of(own) if own.format else own.values
        setattr(layer, name, nn.Parameter(tensor, held.requires_grad))
    elif is_ours:
        held._storage.take(stored)
        held._written()
        held._load = load
    else:
        held.data.copy_(stored.values)
