"""A GGUF file's metadata and tensors, checked against its size and mapped into memory.

The `gguf` package's reader makes arrays for every token of the vocabulary, which takes seconds, and
does not say which tensor a short file lacks.
"""

import itertools
import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nibblemm._container import FilePath
from nibblemm._files import blaming

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_TEXT, _ARRAY = 8, 9
_MOST_AXES = 8
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


class Stored(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]
    """In torch's order."""
    data: NDArray[np.uint8]
    """[..., bytes of a row]"""


class Contents(NamedTuple):
    metadata: dict[str, Any]
    """An array of strings is given as its length."""
    tensors: dict[str, Stored]


class _Header:
    def __init__(self, data: NDArray[np.uint8]) -> None:
        self.data, self.at = data.data, 0

    def take(self, size: int) -> memoryview:
        if size > len(self.data) - self.at:
            raise ValueError("it is not a whole GGUF file: it ends inside its header")
        self.at += size
        return self.data[self.at - size : self.at]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        return str(self.take(self.number("Q")), "utf-8", "replace")

    def value(self) -> Any:
        kind = self.number("I")
        if is_array := kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
        if kind in _NUMBERS:
            code = _NUMBERS[kind]
            return list(self.numbers(code, count)) if is_array else self.number(code)
        if kind != _TEXT:
            raise ValueError(f"its values are of type {kind}, which is not supported")
        if not is_array:
            return self.text()
        for _ in range(count):
            self.take(self.number("Q"))
        return count

    def record(self) -> tuple[tuple[int, ...], int, int]:
        """A tensor's shape, type and offset."""
        if not 1 <= (axes := self.number("I")) <= _MOST_AXES:
            raise ValueError(f"it has {axes} axes")
        return self.numbers("Q", axes)[::-1], self.number("I"), self.number("Q")

    def table(self, count: int, read_entry: Any) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for _ in range(count):
            with blaming(name := self.text()):
                if name in entries:
                    raise ValueError("the file holds it twice")
                entries[name] = read_entry()
        return entries


def _stored(name: str, shape: tuple[int, ...], code: int, start: int, data: Any) -> Stored:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    if code not in GGML_QUANT_SIZES:
        raise ValueError(f"its type is number {code}, which the gguf package does not know")
    kind, (block, size) = GGMLQuantizationType(code).name, GGML_QUANT_SIZES[code]
    if not all(shape) or shape[-1] % block:
        raise ValueError(f"it is {[*shape]}, but rows of {kind} have a multiple of {block} values")
    if (end := start + math.prod(shape) // block * size) > len(data):
        raise ValueError(f"it ends at byte {end} of {len(data)}, so this is not a whole GGUF file")
    return Stored(name, kind, shape, data[start:end].reshape(*shape[:-1], -1))


def _read_part(path: Path) -> Contents:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        data = np.asarray(np.memmap(file, np.uint8, "r"))
    header = _Header(data)
    if (version := header.numbers("I", 2)[1]) not in (2, 3):
        what = f"of version {version}" if version & 0xFFFF else "big-endian"
        raise ValueError(f"it is {what}, which is not supported")
    tensor_count, key_count = header.numbers("Q", 2)
    metadata = header.table(key_count, header.value)
    records = header.table(tensor_count, header.record)
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment & alignment - 1:
        raise ValueError(f"general.alignment is {alignment!r}; it must be a power of two")
    first = header.at + -header.at % alignment
    tensors: dict[str, Stored] = {}
    end = 0
    for name, (shape, code, offset) in sorted(records.items(), key=lambda item: item[1][2]):
        with blaming(name):
            # A wrong type or shape shows here, as an overlap or a gap. llama.cpp allows neither.
            if offset != end:
                after = f"the type and shape of {[*tensors][-1]}" if tensors else "the header"
                raise ValueError(f"it starts at offset {offset}, but by {after} it must be {end}")
            tensors[name] = _stored(name, shape, code, first + offset, data)
        end += tensors[name].data.size + -tensors[name].data.size % alignment
    return Contents(metadata, tensors)


def part_names(name: str) -> list[str]:
    """Of all the files of a model, given that of any one."""
    if not (found := _PART.fullmatch(name)) or not (count := int(found["count"])):
        return [name]
    return [f"{found['stem']}-{i + 1:05}-of-{count:05}.gguf" for i in range(count)]


def read_file(path: FilePath) -> Contents:
    """With the other parts, if it is one of a split model's."""
    path = Path(path)
    if len(names := part_names(path.name)) == 1:
        parts = [_read_part(path)]
    else:
        parts = [_numbered_part(path.with_name(name), i) for i, name in enumerate(names)]
    metadata = parts[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ValueError(
            f"it is one of {count} parts, whose names must end as -00001-of-{count:05}"
        )
    tensors: dict[str, Stored] = {}
    for name, tensor in itertools.chain.from_iterable(part.tensors.items() for part in parts):
        if tensors.setdefault(name, tensor) is not tensor:
            raise ValueError(f"{name}: two parts hold it")
    if len(parts) > 1 and (count := metadata.get("split.tensors.count")) != len(tensors):
        raise ValueError(f"its parts hold {len(tensors)} tensors, but should hold {count}")
    return Contents(metadata, tensors)


def _numbered_part(path: Path, index: int) -> Contents:
    with blaming(path.name):
        if not path.is_file():
            raise ValueError("this part is missing")
        part = _read_part(path)
        if (number := part.metadata.get("split.no")) != index:
            raise ValueError(f"its split.no is {number}; by its name it must be {index}")
        return part
