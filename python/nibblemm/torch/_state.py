"""A layer's weight in a state_dict: the members of the plain form, and a label under `weight`.

The label is the format version and the format, as ASCII bytes. It stops a layer of another scheme
from taking the codes, and its shape stops a dense layer from loading without its weight.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nibblemm import _plain
from nibblemm._files import FORMAT_VERSION, check_version
from nibblemm._format import Format, parse_key
from nibblemm._places import torch_place
from nibblemm._weight import Weight, from_plain


class WholeWeights(OrderedDict[str, Any]):
    """A destination for `state_dict` in which a layer leaves its Weight as it is, packed."""


def state_of(fmt: Format, packed: Tensor) -> dict[str, Tensor]:
    label = list(f"{FORMAT_VERSION} {fmt.key}".encode())
    state = {"weight": torch.tensor(label, dtype=torch.uint8, device=packed.device)}
    return state | _plain.unpack(fmt, packed)


def read_label(label: Any) -> Format:
    if not isinstance(label, Tensor) or label.dtype != torch.uint8 or label.ndim != 1:
        raise ValueError("it is not quantized: load it into the dense layer, and quantize that")
    if label.is_meta:
        raise ValueError("it is on the meta device, which holds no values")
    version, _, key = bytes(label.tolist()).decode(errors="replace").partition(" ")
    check_version(version)
    return parse_key(key)


def weight_from(state: Mapping[str, Tensor], prefix: str, device: Any = None) -> Weight:
    """Packs a layer's entries on `device`, or else where its codes are."""
    fmt = read_label(state[f"{prefix}weight"])
    if missing := [name for name in fmt.members if prefix + name not in state]:
        raise ValueError(f"{prefix}{missing[0]} is missing")
    plain = {name: state[prefix + name] for name in fmt.members}
    place = torch_place(plain["codes"].device if device is None else device)
    plain = {name: place.take(member.detach()) for name, member in plain.items()}
    weight = from_plain(fmt.scheme, fmt.n, fmt.k, plain)
    if weight._format.key != fmt.key:
        raise ValueError(f"{prefix}scales was cast to {plain['scales'].dtype} from {fmt.key!r}")
    return weight
