"""The blocks that calibration takes in turn, and calls of one that leave no trace."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nibblemm.torch._dense import is_stack
from nibblemm.torch._lockstep import Arguments, Run
from nibblemm.torch._samples import copied, elsewhere, home_of, moved, pinned

Watchers = Mapping[str, Callable[..., None]]
"""By the name of a module: what to call with its arguments, just before it runs."""


def owner_of(model: nn.Module, place: str) -> str:
    return place.rpartition(".")[0] if is_stack(model, place) else place


def _block_of(model: nn.Module, owner: str) -> str:
    """The item of the outermost list that holds the module, or else the module itself."""
    path = owner.split(".")
    for depth in range(len(path)):
        parent, item = (model.get_submodule(".".join(path[:d])) for d in (depth, depth + 1))
        is_callable = type(item).forward is not nn.Module.forward
        if isinstance(parent, nn.ModuleList | nn.Sequential) and is_callable:
            return ".".join(path[: depth + 1])
    return owner


def places_by_block(model: nn.Module, places: Iterable[str]) -> dict[str, list[str]]:
    """A block that stands in a list twice goes by its first name."""
    names: dict[int, str] = {}
    found: dict[str, list[str]] = {}
    for place in places:
        name = _block_of(model, owner_of(model, place))
        found.setdefault(names.setdefault(id(model.get_submodule(name)), name), []).append(place)
    return found


def _positional(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...]:
    return inspect.signature(module.forward).bind(*args, **kwargs).args if kwargs else args


@contextlib.contextmanager
def watching(model: nn.Module, watchers: Watchers) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name, watcher in watchers.items():

            def hook(module: nn.Module, args: Any, kwargs: Any, watcher: Any = watcher) -> None:
                watcher(*_positional(module, args, kwargs))

            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def main_tensor(output: Any) -> Tensor | None:
    return next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), None)


class _Reached(BaseException):
    """Ends a call whose rest is not needed."""


class Block:
    """A module of a model. Within `with`, it is on the device that does the work."""

    def __init__(self, model: nn.Module, name: str, device: torch.device | None) -> None:
        self.model, self.name = model, name
        self.device = elsewhere(self.module, device)
        self._home = home_of(self.module) if self.device else None

    @property
    def module(self) -> nn.Module:
        """Looked up each time, since a block that is one layer gets replaced."""
        return self.model.get_submodule(self.name)

    def __enter__(self) -> "Block":
        self.module.to(self.device)
        return self

    def __exit__(self, *_: Any) -> None:
        self.module.to(self._home)

    def output_for(self, run: Run) -> Any:
        """The call itself, with its effects on lists and dicts. The output goes home."""
        given, (args, kwargs) = run.arguments, moved(run.arguments, self.device)
        output = self.module.forward(*args, **kwargs)
        for own, used in zip(
            (*given.args, *given.kwargs.values()), (*args, *kwargs.values()), strict=True
        ):
            if own is not used and isinstance(own, list | dict):
                own.clear()
                (own.extend if isinstance(own, list) else own.update)(moved(used, self._home))
        if self._home == torch.device("cpu"):
            return pinned(output, self.device)
        return moved(output, self._home)

    def rehearse(self, arguments: Arguments, watchers: Watchers) -> Any:
        args, kwargs = copied(arguments, self.device)
        if self.name in watchers:  # its hooks ran before the door
            watchers[self.name](*_positional(self.module, args, kwargs))
        with watching(self.model, {name: w for name, w in watchers.items() if name != self.name}):
            return self.module.forward(*args, **kwargs)

    def input_of(self, layer: str, arguments: Arguments) -> Tensor | None:
        """Runs as far as the layer. None if the call never gets there."""

        def stop(x: Tensor, *_: Any) -> None:
            raise _Reached(x)

        try:
            self.rehearse(arguments, {layer: stop})
        except _Reached as reached:
            return reached.args[0]
        return None
