"""Choosing a scheme for each layer."""

import contextlib
import glob
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm import _native
from nibblemm._format import SPARSE, Format
from nibblemm._linear import linear, row_count
from nibblemm._places import torch_place
from nibblemm._quantize import format_for
from nibblemm._torch.places import TORCH_DTYPES
from nibblemm.torch import _layers
from nibblemm.torch._blocks import Block, owner_of, places_by_block
from nibblemm.torch._budget import Option, spare_bits, spend, without_slow
from nibblemm.torch._calibration import observe
from nibblemm.torch._choice import choose_layers
from nibblemm.torch._dense import dense_matrix, holder_of, is_stack, key_at, layout_of
from nibblemm.torch._guide import Guide, quantize_under
from nibblemm.torch._inputs import spread_over
from nibblemm.torch._lockstep import Arguments, Run, in_lockstep
from nibblemm.torch._samples import Samples, batches_of, call_with, inferring
from nibblemm.torch._sensitivity import sensitivities
from nibblemm.torch._stages import trace_stages

_SCHEMES = ("w2a16-g64-zp", "nf3-g128", "nf4", "nf4-g128", "nf4-g64", "nf4-g32", "w8a16")
_FAST_AT_LARGE_M = ("w4a8-h64", "w8a8-h64", "w4a8-s24", "w8a8-s24")
_TRIED_ROWS, _TRIED_EXPERTS, _MOST_BATCHES = 64, 4, 8


def _experts_at(model: nn.Module, place: str) -> tuple[int, Callable[[int], Tensor]]:
    """How many the place has, where a layer counts as one, and each one's [N, K]."""
    module, name = holder_of(model, key_at(model, place))
    if not is_stack(model, place):
        return 1, lambda _: dense_matrix(module).detach()
    dense = getattr(module, name).detach()
    return len(dense), lambda expert: layout_of(module, name).to_stack(dense[expert])


def _stored_bits(fmt: Format, code_bits: int) -> int:
    others = (member for name, member in fmt.members.items() if name != "codes")
    other_bytes = sum(math.prod(m.shape) * TORCH_DTYPES[m.dtype].itemsize for m in others)
    return fmt.n * fmt.k * code_bits + 8 * other_bytes


def _option(
    model: nn.Module, places: list[str], scheme: str, rows: int | None, device: Any
) -> Option:
    code_bits = stored_bits = int(re.findall(r"\d", scheme)[0])
    if scheme.endswith(SPARSE):  # being fast must not let it push a dense scheme off the menu
        code_bits, stored_bits = 0, code_bits // 2 + 1
    weights, bits, microseconds = 0, 0, 0.0
    for count, expert in (_experts_at(model, place) for place in places):
        matrix = expert(0)
        fmt = format_for(matrix, _layers.fitted(scheme, matrix.shape[1]))
        weights += count * matrix.numel()
        bits += count * _stored_bits(fmt, stored_bits)
        if rows:
            context = torch_place(device or matrix.device).context
            microseconds += count * _native.estimate_time(context, fmt.raw, rows)
    return Option(scheme, code_bits, weights, bits, microseconds=microseconds)


def _relative_errors(
    model: nn.Module, place: str, schemes: list[str], guide: Guide
) -> dict[str, float]:
    """Squared, and a mean over tokens. A few rows of a few experts stand for all."""
    count, expert = _experts_at(model, place)
    found = defaultdict(list)
    for e in spread_over(torch.arange(count), _TRIED_EXPERTS).tolist():
        if (seen := guide.seen(e)) is None or not seen.factored:
            continue
        dense, x = spread_over(expert(e), _TRIED_ROWS), seen.some_rows.float()
        wanted = x @ dense.float().T
        for scheme in schemes:
            weight = quantize_under(seen.factored, dense, _layers.fitted(scheme, x.shape[1]))
            errors = (linear(x, weight) - wanted).square().sum(1) / wanted.square().sum(1)
            found[scheme].append(float(errors.nan_to_num(0, 0, 0).mean()))
    return {scheme: statistics.fmean(errors) for scheme, errors in found.items()}


def _measure(
    model: nn.Module, schemes: dict[str, list[str]], batches: list[Arguments], device: Any
) -> dict[str, dict[str, float]]:
    """The error of each place under each of its schemes, once calibrated."""
    by_block, found = places_by_block(model, schemes), dict[str, dict[str, float]]()
    runs = [Run(call_with(model, batch)) for batch in batches]
    with contextlib.closing(in_lockstep(model, by_block, runs)) as turns:
        for name, waiting in turns:
            with Block(model, name, device) as block:
                guides = observe(block, by_block.pop(name), (run.arguments for run in waiting))
                for place, guide in guides.items():
                    found[place] = _relative_errors(model, place, schemes[place], guide)
                for run in waiting if by_block else ():
                    run.resume(block.output_for(run))
    return found


def _groups(model: nn.Module, places: list[str], batch: Arguments, device: Any) -> list[list[str]]:
    """Tied weights need one scheme. So do layers that share an X, for a server to join them."""
    layers = places_by_block(model, (place for place in places if not is_stack(model, place)))
    stages = trace_stages(model, layers, call_with(model, batch), device).values()
    tied = defaultdict(list)
    for place in places:
        tied[_layers.identity(model.get_parameter(key_at(model, place)))].append(place)
    group_of = {place: [place] for place in places}
    for bound in [*tied.values(), *(stage.layers for own in stages for stage in own)]:
        joined = list(dict.fromkeys(other for place in bound for other in group_of[place]))
        group_of |= dict.fromkeys(joined, joined)
    return [group for place, group in group_of.items() if place == group[0]]


def choose_schemes(
    model: nn.Module,
    samples: Samples,
    bits: float = 4.5,
    rows: int | None = None,
    *,
    schemes: Iterable[str] | None = None,
    filter: _layers.Filter | None = None,
    device: Any = None,
) -> dict[str, str]:
    """A scheme for each layer, to give `quantize_model` along with the samples. Nothing changes.

    samples: as for its `calibration`. The first eight batches count.
    bits: the most that a quantized weight takes on average, with its share of the scales. They are
        spent where they lower the error of the model's output most.
    rows: the M that the model will run. Schemes that are slow there are left out.
    schemes: those to choose from. By default tables and integers of 2 to 8 bits. With `rows`,
        also those that quantize X, dense and sparse.
    filter, device: as for `quantize_model`. Times are estimated for `device`, or the model's own.
    """
    _layers.check_model(model)
    if not bits > 0:
        raise ValueError(f"bits is {bits}; it must be above 0")
    rows = None if rows is None else row_count(rows)
    given = _SCHEMES + _FAST_AT_LARGE_M * bool(rows) if schemes is None else schemes
    if isinstance(given, str) or not (names := [_layers.canonical(name) for name in given]):
        raise ValueError("schemes must be a list of at least one name")
    places = list(choose_layers(model, names[0], filter)[0])
    device = None if device is None else torch.device(device)
    with inferring(model):
        batches = batches_of(model, samples, device)[:_MOST_BATCHES]
        groups = _groups(model, places, batches[0], device)
        menus = [
            without_slow([_option(model, group, name, rows, device) for name in names], bits)
            for group in groups
        ]
        spare_bits(menus, bits)
        costs = sensitivities(model, {owner_of(model, place) for place in places}, batches)
        tried = {p: [o.scheme for o in m] for g, m in zip(groups, menus, strict=True) for p in g}
        errors = _measure(model, tried, batches, device)
    for group, menu in zip(groups, menus, strict=True):
        for i, option in enumerate(menu):
            error = sum(
                costs[owner_of(model, p)] * errors.get(p, {}).get(option.scheme, 0) for p in group
            )
            if not math.isfinite(error):
                raise ValueError(f"{group[0]}: its outputs or their gradients are not finite")
            menu[i] = option._replace(error=error)
    chosen = zip(groups, spend(menus, bits), strict=True)
    return {glob.escape(place): option.scheme for group, option in chosen for place in group}
