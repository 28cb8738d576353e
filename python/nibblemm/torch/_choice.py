"""Choosing which of a model's layers and stacks of experts to quantize."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from nibblemm._files import blaming
from nibblemm._format import make_format
from nibblemm.torch import _layers
from nibblemm.torch._dense import (
    dense_matrix,
    holder_of,
    is_conv1d,
    is_linear,
    layout_of,
    module_at,
    place_of,
    stack_names,
)
from nibblemm.torch._holder import holds_quantized
from nibblemm.torch._offload import check_not_on_disk

A_ROUTER = "a router"
_ROUTER = re.compile(r"(?:^|\.)(gate|\w*router)(?=\.|$)")


def _other_matrices(name: str, module: nn.Module) -> dict[str, str]:
    """Large parameters of modules that are not linear layers."""
    found = {}
    for key, parameter in module.named_parameters(name, recurse=False):
        if key.rpartition(".")[2].removesuffix("_bias") in stack_names(module):
            continue
        if parameter.ndim == 3 and not hasattr(module, "kernel_size") and min(parameter.shape) > 1:
            found[key] = "a 3-D parameter, as of experts that transformers does not list"
        elif parameter.ndim >= 2:
            found[key] = f"a parameter of {type(module).__name__}, which is not a linear layer"
    return found


def _router_path(model: nn.Module, name: str) -> str | None:
    """The name within its block, for what lies in a `gate` or a `router` beside `experts`."""
    for found in _ROUTER.finditer(name):
        if module_at(model, f"{name[: found.start(1)]}experts") is not None:
            return name[found.start(1) :]
    return None


def _is_spared_router(model: nn.Module, name: str, patterns: Iterable[str]) -> bool:
    """A small error there picks other experts. Only a pattern that spells it out takes one."""
    path = _router_path(model, name)
    pattern = next((pattern for pattern in patterns if fnmatchcase(name, pattern)), "")
    return path is not None and not pattern.endswith(path)


def _places_in(
    model: nn.Module, name: str, module: Any, subclasses: bool
) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each with the layer that a filter sees, and why it cannot be quantized."""
    if is_linear(module):
        reason = _layers.obstacle(name, module, holder_of(model, name)[0])
        if not reason and _layers.has_own_forward(module) and not subclasses:
            reason = f"{type(module).__name__} has a forward of its own"
        yield name, module, reason
    for own in stack_names(module):
        place, dense = f"{name}.{own}".removeprefix("."), getattr(module, own)
        n, k = layout_of(module, own).turned(dense.shape)[-2:]
        expert = nn.Linear(k, n, getattr(module, "has_bias", False), "meta")
        expert.weight = nn.Parameter(expert.weight.to(dense.dtype), requires_grad=False)
        yield place, expert, _layers.stack_obstacle(place, module)


def choose_layers(
    model: nn.Module,
    schemes: _layers.Schemes,
    wanted: _layers.Filter | None,
    *,
    subclasses: bool = False,
) -> tuple[dict[str, str], dict[str, str]]:
    """By name: the scheme of each place to quantize, and why each other matrix stays as it is.

    subclasses: also take those with a forward of their own that is known to be the plain one.
    """
    check_not_on_disk(model)
    patterns = _layers.patterns_of(schemes)
    places, chosen = [], {}
    left: dict[str, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not is_linear(module):
            for key, why in _other_matrices(name, module).items():
                left[key] = A_ROUTER if _router_path(model, key) else why
        for place, layer, reason in _places_in(model, name, module, subclasses):
            places.append(place)
            scheme = _layers.first_match(patterns, place)
            if reason:
                left[place] = reason
            elif _is_spared_router(model, place, patterns):
                left[place] = A_ROUTER
            elif scheme is None or (wanted and not wanted(place, layer)):
                left[place] = "not selected"
            else:
                n, k = dense_matrix(layer).shape
                with blaming(place):
                    chosen[place] = make_format(_layers.fitted(scheme, k), n, k).scheme
    _layers.check_all_match(patterns, places)
    for find in (_unmatched_ties, _lone_stacks):
        for place, reason in find(model, chosen).items():
            del chosen[place]
            left[place] = reason
    return chosen, left


def _unmatched_ties(model: nn.Module, chosen: dict[str, str]) -> dict[str, str]:
    """Places whose weight also serves something that would not get the same quantized weight."""

    def outcome(key: str) -> tuple[Any, ...] | None:
        if place_of(key) not in chosen:
            return None
        module, name = holder_of(model, key)
        return chosen[place_of(key)], is_conv1d(module), layout_of(module, name)

    ties = defaultdict(list)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        ties[_layers.identity(parameter)].append(key)
    return {
        place_of(key): f"tied to {other}"
        for keys in ties.values()
        for key in filter(outcome, keys)
        for other in keys
        if outcome(other) != outcome(key)
    }


def dense_partner(model: nn.Module, place: str, quantized: Container[str] = ()) -> str | None:
    """The other stack of the same experts, if it is dense and not among `quantized`."""
    experts, name = holder_of(model, place)
    for other in stack_names(experts) if name in stack_names(experts) else ():
        if place.removesuffix(name) + other not in quantized and not holds_quantized(
            experts, other
        ):
            return other
    return None


def _lone_stacks(model: nn.Module, chosen: dict[str, str]) -> dict[str, str]:
    """The quantized product of experts needs both of their stacks."""
    partners = {place: dense_partner(model, place, chosen) for place in chosen}
    return {place: f"the experts' {name} stays dense" for place, name in partners.items() if name}
