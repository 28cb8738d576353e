"""accelerate's offloading, which looks a layer's parameters up in its state_dict."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from nibblemm.torch._state import weight_from


class PackingMap(Mapping[str, Tensor]):
    """Adds `packed` to a layer's offloaded state, by packing it whenever it is asked for."""

    def __init__(self, state: Mapping[str, Tensor], device: Any) -> None:
        self.state, self.device = state, device

    def __getitem__(self, name: str) -> Tensor:
        if name == "packed":
            return weight_from(self.state, "", self.device)._packed
        return self.state[name]

    def __iter__(self) -> Iterator[str]:
        yield "packed"
        yield from self.state

    def __len__(self) -> int:
        return len(self.state) + 1


def offloading_hooks(hook: Any) -> list[Any]:
    """Those in one of accelerate's hooks, which may be a sequence of others, or None."""
    if hasattr(hook, "hooks"):
        return [found for inner in hook.hooks for found in offloading_hooks(inner)]
    return [hook] if getattr(hook, "offload", False) else []


def teach_to_pack(hook: Any) -> None:
    for offloader in offloading_hooks(hook):
        state = offloader.weights_map
        if not isinstance(state, PackingMap) and "packed" not in state:
            offloader.weights_map = PackingMap(state, offloader.execution_device)
