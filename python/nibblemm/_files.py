"""Weights in files, as docs/file-format.md describes them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nibblemm import _container, _plain
from nibblemm._container import FilePath
from nibblemm._dtypes import U8
from nibblemm._format import MEMBERS, Format
from nibblemm._place import NUMPY, Array, Place
from nibblemm._places import destination
from nibblemm._weight import Weight, check_weight, from_plain

FIRST_VERSION, LATEST_VERSION = 1, 2
VERSION_KEY = "nibblemm.format_version"


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Names `subject` in the errors that bad data raises."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject}: {error}") from None


def version_for(formats: Iterable[Format]) -> int:
    """The lowest that can hold them, so that older releases read what they can."""
    is_new = any(
        fmt.experts
        or fmt.members["scales"].dtype == U8
        or "smoothing" in fmt.members
        or fmt.is_sparse
        or fmt.scheme.startswith(("q4_1", "q5_1"))
        for fmt in formats
    )
    return LATEST_VERSION if is_new else FIRST_VERSION


def check_version(version: object) -> None:
    if str(version) not in (str(FIRST_VERSION), str(LATEST_VERSION)):
        known = f"{FIRST_VERSION} and {LATEST_VERSION}"
        raise ValueError(f"the format version is {version}; this release reads {known}")


def write_file(
    path: FilePath,
    weights: Mapping[str, Weight],
    others: Mapping[str, Array],
    notes: Mapping[str, str],
) -> None:
    """Writes weights, with other tensors and more metadata as they are."""
    tensors = dict(others)
    metadata = {VERSION_KEY: str(version_for(w._format for w in weights.values())), **notes}
    for name, weight in weights.items():
        n, k = weight._format.n, weight._format.k
        metadata |= {f"{name}.scheme": weight.scheme, f"{name}.n": str(n), f"{name}.k": str(k)}
        metadata[f"{name}.members"] = " ".join(weight._format.members)
        for member, array in _plain.unpack(weight._format, weight._packed).items():
            # Off the GPU at once, so that it never holds two copies of a model.
            stays = isinstance(array, np.ndarray) or array.is_meta
            tensors[f"{name}.{member}"] = array if stays else array.cpu()
    _container.write(path, tensors, metadata)


def save(path: FilePath, weights: Mapping[str, Weight]) -> None:
    """Writes weights, by name, to a safetensors file. It replaces `path` whole or not at all."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is a {type(weights).__name__}; it must map names to weights")
    for name, weight in weights.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"weights has the key {name!r}; a name must be a string, not empty")
        check_weight(f"weights[{name!r}]", weight)
    write_file(path, weights, {}, {})


def _read_weight(reader: _container.Reader, name: str, members: list[str], place: Place) -> Weight:
    if unknown := set(members) - set(MEMBERS):
        raise ValueError(f"the tensor {name}.{min(unknown)} is unknown to this release")
    n, k = (reader.metadata.get(f"{name}.{size}", "") for size in "nk")
    if not (n.isdecimal() and k.isdecimal()):
        raise ValueError(f"the metadata gives n as {n!r} and k as {k!r}; both must be numbers")
    # The scheme does not tell whether a weight has a perm or the like. Older files have no list.
    listed = reader.metadata.get(f"{name}.members")
    if listed is not None and (odd := set(listed.split()) ^ set(members)):
        fault = "is not among the members in the metadata" if min(odd) in members else "is missing"
        raise ValueError(f"the tensor {name}.{min(odd)} {fault}")
    plain = {member: place.take(reader.read(f"{name}.{member}")) for member in members}
    return from_plain(reader.metadata[f"{name}.scheme"], int(n), int(k), plain)


def read_file(path: FilePath, place: Place) -> tuple[dict[str, Weight], list[str]]:
    """A file's weights, and the names of its other tensors."""
    with Path(path).open("rb") as file, blaming(path):
        reader = _container.Reader(file)
        if VERSION_KEY not in reader.metadata:
            raise ValueError(f"it is not a nibblemm file: its metadata has no {VERSION_KEY}")
        check_version(reader.metadata[VERSION_KEY])
        names = {key.removesuffix(".scheme") for key in reader.metadata if key.endswith(".scheme")}
        members, others = defaultdict(list), []
        for tensor in reader.names:
            owner, _, member = tensor.rpartition(".")
            if owner in names:
                members[owner].append(member)
            elif f"{owner}.k" in reader.metadata:
                raise ValueError(f"the metadata has no {owner}.scheme")
            else:
                others.append(tensor)
        weights = {}
        for name in sorted(names):
            with blaming(f"the weight {name!r}"):
                weights[name] = _read_weight(reader, name, members[name], place)
        return weights, others


def load(path: FilePath, device: Any = "cpu") -> dict[str, Weight]:
    """The weights of a file, by name. Under the string "cpu" they give NumPy arrays; on any other
    device, `torch.device("cpu")` too, they give tensors."""
    return read_file(path, destination(device, NUMPY))[0]
