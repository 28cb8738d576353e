"""nibblemm.h's calls on files, from the copy of the library that the package holds."""

import ctypes as c
import os
from contextlib import contextmanager
from typing import NamedTuple

from nibblemm import _native

LIBRARY = c.CDLL(_native.__file__)
LIBRARY.nmm_last_error.restype = c.c_char_p
INVALID_ARGUMENT = 1


class Format(c.Structure):
    _fields_ = (("nk", c.c_int64 * 2), ("family", c.c_int32), ("rest", c.c_int32 * 19))


class Entry(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("tied_to", c.c_char_p),
        ("bytes", c.c_size_t),
        ("format", Format),
        ("dtype_tag", c.c_char_p),
        ("dtype", c.c_int32),
        ("axes", c.c_int32),
        ("shape", c.POINTER(c.c_int64)),
        ("reserved", c.c_int64 * 8),
    )


class PackedWeight(c.Structure):
    _fields_ = (
        ("format", Format),
        ("data", c.c_void_p),
        ("bytes", c.c_size_t),
        ("reserved", c.c_int64 * 4),
    )


class Contents(NamedTuple):
    weights: dict
    """Each one's nmm_format and packed form, as bytes."""
    tensors: dict
    """Each one's tag, shape and bytes."""
    ties: dict


def _call(function, *arguments):
    if status := getattr(LIBRARY, function)(*arguments):
        message = LIBRARY.nmm_last_error().decode(errors="replace")
        raise ValueError(message) if status == INVALID_ARGUMENT else OSError(message)


@contextmanager
def _holding(opener, argument, closer):
    handle = c.c_void_p()
    _call(opener, argument, c.byref(handle))
    try:
        yield handle
    finally:
        getattr(LIBRARY, closer)(handle)


def _load(context, file, entry):
    weight = PackedWeight()
    _call("nmm_file_load", context, file, entry.name, c.byref(weight), None)
    packed = c.string_at(weight.data, entry.bytes)
    _call("nmm_free", context, c.c_void_p(weight.data))
    return bytes(weight.format), packed


def _read(file, entry):
    data = c.create_string_buffer(entry.bytes)
    _call("nmm_file_read", file, entry.name, c.c_size_t(0), c.c_size_t(entry.bytes), data)
    return entry.dtype_tag.decode(), entry.shape[: entry.axes], data.raw


def read_in_c(path):
    contents, entries, count = Contents({}, {}, {}), c.POINTER(Entry)(), c.c_int64()
    on_the_cpu = (c.c_char_p * 32)(b"cpu")  # an nmm_context_options
    with (
        _holding("nmm_file_open", os.fsencode(path), "nmm_file_close") as file,
        _holding("nmm_context_create", on_the_cpu, "nmm_context_destroy") as context,
    ):
        _call("nmm_file_list", file, c.byref(entries), c.byref(count))
        for entry in entries[: count.value]:
            name = entry.name.replace(b"\xc0\x80", b"\0").decode()
            if entry.tied_to:
                contents.ties[name] = entry.tied_to.decode()
            if entry.format.family:
                contents.weights[name] = _load(context, file, entry)
            else:
                contents.tensors[name] = _read(file, entry)
    return contents


def as_in_c(weights):
    return {name: (w._format.raw, bytes(w._packed.tolist())) for name, w in weights.items()}
