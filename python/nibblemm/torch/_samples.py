"""Calibration samples, as calls of a model."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from nibblemm.torch._lockstep import Arguments

Samples: TypeAlias = Iterable[Any] | Callable[[], Any]


def _arguments_of(batch: Any) -> Arguments:
    if isinstance(batch, Mapping):
        return Arguments((), dict(batch))
    return Arguments(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})


def moved(tree: Any, device: torch.device | None) -> Any:
    return tree if device is None else tree_map_only(Tensor, lambda t: t.to(device), tree)


def pinned(tree: Any, device: torch.device | None) -> Any:
    """On the CPU, in memory that torch reuses, and that a GPU copies many times as fast."""
    tree = tree_map_only(Tensor, lambda t: t.to("cpu", non_blocking=True), tree)
    torch.accelerator.synchronize(device)
    return tree


def _is_cache(leaf: Any) -> bool:
    return type(leaf).__name__.endswith("Cache")


def elsewhere(module: nn.Module, device: torch.device | None) -> torch.device | None:
    """`device`, unless the module is there already."""
    is_there = device is None or torch.empty(0, device=device).device == home_of(module)
    return None if is_there else device


def home_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def copied(arguments: Arguments, device: torch.device | None = None) -> Arguments:
    """A module may write into its tensors, and add to a cache of keys and values."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True)
        return copy.deepcopy(leaf) if _is_cache(leaf) else leaf

    return tree_map(own, arguments)


def _recorded(model: nn.Module, function: Callable[[], Any]) -> list[Arguments]:
    calls: list[Arguments] = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(copied(Arguments(args, kwargs)))

    with model.register_forward_pre_hook(record, with_kwargs=True, prepend=True):
        function()
    if not calls:
        raise ValueError("calibration is a function that never called the model")
    return calls


def batches_of(model: nn.Module, samples: Samples, device: torch.device | None) -> list[Arguments]:
    if isinstance(samples, Tensor | Mapping | str):
        kind = type(samples).__name__
        raise TypeError(f"calibration is a {kind}; it must be a list of batches, or a function")
    if callable(samples):
        batches = _recorded(model, samples)
    else:
        home = None if home_of(model).type == "meta" else home_of(model)
        batches = [moved(_arguments_of(batch), home) for batch in samples]
    if not batches:
        raise ValueError("calibration holds no samples")
    for i, batch in enumerate(batches):
        if any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in tree_leaves(batch)):
            raise ValueError(f"calibration: sample {i} holds NaN")
        if elsewhere(model, device) and any(map(_is_cache, tree_leaves(batch))):
            raise ValueError(
                f"calibration: sample {i} holds a cache, as in generate, which cannot go to "
                f"{device} with each block. Give the generated tokens as batches"
            )
    return batches


def call_with(model: nn.Module, batch: Arguments) -> Callable[[], Any]:
    args, kwargs = copied(batch)
    return functools.partial(model, *args, **kwargs)


@contextlib.contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """With no dropout, and no cache, which would grow each time that a block runs again."""
    training = [name for name, module in model.named_modules() if module.training]
    configs = (getattr(module, "config", None) for module in model.modules())
    caching = [config for config in configs if getattr(config, "use_cache", False) is True]
    model.eval()
    for config in caching:
        setattr(config, "use_cache", False)  # noqa: B010
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for name in training:
            model.get_submodule(name).training = True
        for config in caching:
            setattr(config, "use_cache", True)  # noqa: B010
