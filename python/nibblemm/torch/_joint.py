"""Weights that lie in one packed matrix, so that one product serves them all."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm import _plain
from nibblemm._format import OF_X, Format
from nibblemm._native import PACKED_VERSION
from nibblemm._places import place_of
from nibblemm._torch.ops import declare, format_of
from nibblemm._weight import concat, wrap
from nibblemm.torch._cuts import rows_sharing_a_scale
from nibblemm.torch._storage import Storage


def _cut(packed: Tensor, key: str, version: int, start: int, rows: int) -> Tensor:
    """The packed bytes of some rows. It never waits for the stream."""
    fmt = format_of(key, version)
    own, plain = fmt.resized(rows, fmt.k), _plain.unpack(fmt, packed)
    for name in plain.keys() - {"table", *OF_X}:
        first = start if name == "codes" else start // rows_sharing_a_scale(wrap(fmt, packed))
        plain[name] = plain[name][first : first + own.members[name].shape[0]]
    return _plain.pack(place_of("w", packed), own, plain, unchecked=True)


def _fake_cut(packed: Tensor, key: str, version: int, start: int, rows: int) -> Tensor:
    fmt = format_of(key, version)
    return packed.new_empty(fmt.resized(rows, fmt.k).packed_bytes)


declare(
    "cut(Tensor packed, str format, int version, int start, int rows) -> Tensor", _cut, _fake_cut
)


@dataclass(eq=False)
class Joint:
    format: Format
    values: Tensor
    owner: Callable[[], Any] = lambda: None
    """Gives the module that holds all the layers. They stay together when it is moved or copied."""
    parts: "weakref.WeakSet[Part]" = field(default_factory=weakref.WeakSet)
    move: dict[int, Any] | None = None
    """While the owner moves: a memo that leads all the parts to one new joint."""

    def cut(self, start: int, rows: int) -> Tensor:
        return torch.ops.nibblemm.cut(self.values, self.format.key, PACKED_VERSION, start, rows)

    def dissolve(self) -> None:
        """Gives each part bytes of its own."""
        with torch.inference_mode(False):
            own: list[Any] = [(part, part.values) for part in self.parts]
        for part, values in own:
            part.__class__, part.values = Storage, values
            del part.joint, part.start
        self.parts.clear()


class Part(Storage):
    """A storage whose rows lie in a joint. Its `values` are a copy, which is cut at each use."""

    format: Format
    joint: Joint

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """What `dataclasses.replace` makes of a part has its own bytes."""
        return Storage(*args, **kwargs)

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self.joint.cut(self.start, self.format.n)

    @property
    def memory(self) -> Tensor:
        return self.joint.values

    def separate(self) -> None:
        self.joint.dissolve()

    def take(self, other: Storage) -> None:
        """In the joint's own bytes, if the values can be joined with those of the other parts."""
        joint, end = self.joint, self.start + self.format.n
        if other.format and other.format.key == self.format.key and not joint.values.is_meta:
            before, after = (
                [wrap(self.format.resized(rows, self.format.k), joint.cut(start, rows))]
                if rows
                else []
                for start, rows in ((0, self.start), (end, joint.format.n - end))
            )
            try:
                own = wrap(self.format, other.values.to(joint.values.device))
                joint.values.copy_(concat([*before, own, *after])._packed)
                return
            except ValueError:  # it brings another table, permutation or the like
                pass
        self.separate()
        Storage.take(self, other)

    def copied(
        self, memo: dict[int, Any], copy: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> "Part":
        """The same rows of a copy of the joint, which all that give this `memo` share."""
        old = self.joint
        if id(old) not in memo:
            owner = old.owner()
            memo[id(old)] = Joint(
                old.format, copy(old.values), weakref.ref(memo.get(id(owner), owner))
            )
        return make_part(Storage(self.format, old.values, dtype), memo[id(old)], self.start)


def make_part(storage: Any, joint: Joint, start: int) -> Part:
    """In place, so that the views of a weight follow it."""
    del storage.values
    storage.__class__, storage.joint, storage.start = Part, joint, start
    joint.parts.add(storage)
    return storage


def join(storages: Sequence[Any], owner: nn.Module) -> None:
    """Raises ValueError, and changes nothing, for weights that `concat` refuses."""
    with torch.inference_mode(False):
        whole = concat(wrap(storage.format, storage.values) for storage in storages)
    joint, start = Joint(whole._format, whole._packed, weakref.ref(owner)), 0
    for storage in storages:
        start += make_part(storage, joint, start).format.n


@contextlib.contextmanager
def moving_together(owner: nn.Module) -> Iterator[None]:
    storages = (getattr(parameter, "_storage", None) for parameter in owner.parameters())
    joints = {s.joint for s in storages if isinstance(s, Part) and s.joint.owner() is owner}
    for joint in joints:
        joint.move = {}
    try:
        yield
    finally:
        for joint in joints:
            joint.move = None


def own_columns(y: Tensor, start: int, count: int) -> Tensor:
    """A part's share of a joint's product, laid out as its own product would be."""
    columns = y.narrow(-1, start, count)
    if y.requires_grad:  # autograd takes a write to one view for a write to all
        return columns.clone(memory_format=torch.contiguous_format)
    return columns.contiguous()
