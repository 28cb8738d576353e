"""GGUF's types and its container: split files, stacks, and damage."""

import struct

import numpy as np
import pytest
import torch
from gguf_files import TYPES, decoded, gguf, random_blocks, write

from nibblemm.checkpoints._gguf_types import SCHEMES
from nibblemm.checkpoints.gguf import load, read

TENSORS = {
    "first": random_blocks("Q4_0", 8, 64),
    "stack": random_blocks("Q8_0", 3, 8, 32),
    "last": random_blocks("Q4_0", 16, 32),
}
METADATA = {"tokenizer.ggml.tokens": ["a", "bc"], "sections": [1, 2]}


def assert_has_all(weights):
    assert weights.keys() == TENSORS.keys()
    for name, weight in weights.items():
        assert torch.equal(torch.as_tensor(weight.dequantize()), decoded(*TENSORS[name]))


@pytest.mark.parametrize("kind", SCHEMES)
def test_any_blocks_decode_as_the_gguf_package_does(kind, tmp_path):
    columns, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = np.random.default_rng(0).integers(256, size=(1000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = decoded(kind, blocks).abs().amax(1)
    usable = blocks[((largest > 1e-9) & (largest < 1e9)).numpy()]
    data = usable[: 5 * 512 // columns].reshape(5, -1)
    weight = load(write(tmp_path / "model.gguf", "llama", {}, {"w": (kind, data)}))["w"]
    assert (weight.scheme, weight.shape) == (SCHEMES[kind], (5, 512))
    np.testing.assert_array_equal(weight.dequantize(), decoded(kind, data))


def test_another_type_is_left_or_refused(tmp_path):
    others = {"rare": random_blocks("Q2_K", 2, 256), "dense": ("F32", np.ones((2, 32), "f"))}
    path = write(tmp_path / "model.gguf", "llama", {}, TENSORS | others)
    with pytest.warns(UserWarning, match=r"1 quantized tensors are not read, such as rare \(Q2_K"):
        assert_has_all(load(path))
    for name, message in (("rare", "rare: its type is Q2_K"), ("other", "no tensor other")):
        with pytest.raises(ValueError, match=message):
            load(path, [name])


def test_matrices_and_stacks(tmp_path):
    path = write(tmp_path / "model.gguf", "llama", METADATA, TENSORS)
    assert_has_all(load(path))
    assert_has_all({tensor.name: read(tensor) for tensor in gguf.GGUFReader(path).tensors})


def test_any_part_of_a_split_model_stands_for_all(tmp_path):
    write(tmp_path / "model.gguf", "llama", METADATA, TENSORS, split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    assert_has_all(load(second))
    with pytest.raises(ValueError, match="it is one of 3 parts"):
        load(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(ValueError, match=f"{first.name}: this part is missing"):
        load(second)
    first.write_bytes(third.read_bytes())
    with pytest.raises(ValueError, match=rf"{first.name}: its split\.no is 2"):
        load(second)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = write(path := tmp_path / "model.gguf", "llama", METADATA, TENSORS).read_bytes()
    ends = {t.name: t.data_offset + t.n_bytes for t in gguf.GGUFReader(path).tensors}
    header = gguf.GGUFReader(path).data_offset
    for size in (*range(0, header - 32, 3), *range(header, ends["last"], 61)):
        (short := tmp_path / "short.gguf").write_bytes(whole[:size])
        name = next(name for name, end in ends.items() if size < end)
        message = f"{name}: it ends at byte {ends[name]} of {size}"
        with pytest.raises(ValueError, match=message if size >= header else "not a .*GGUF file"):
            load(short)


def record(name, k, n, kind, axes=2):
    return name + struct.pack("<IQQI", axes, k, n, kind)


FIRST = record(b"first", 64, 8, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "it is big-endian"),
        (b"GGUF\3", b"GGUF\1", "it is of version 1"),
        (b"stack", b"first", "first: the file holds it twice"),
        (FIRST, record(b"first", 64, 8, 999), "first: its type is number 999"),
        (FIRST, record(b"first", 48, 8, 2), r"first: it is \[8, 48\], but rows of Q4_0"),
        (FIRST, record(b"first", 64, 0, 2), r"first: it is \[0, 64\]"),
        (FIRST, record(b"first", 64, 2**62, 2), "first: it ends at byte"),
        (FIRST, record(b"first", 64, 8, 2, axes=2**31), "first: it has 2147483648 axes"),
        (FIRST, record(b"first", 64, 8, 8), "stack: it starts at .* the type and shape of first"),
        (FIRST, record(b"first", 32, 8, 2), "stack: it starts at .* the type and shape of first"),
        (
            b"sections\t\0\0\0\5\0\0\0\2\0\0\0\0",
            b"sections\t\0\0\0\5\0\0\0\2\0\0\0\1",
            "sections: ",
        ),
        (TENSORS["last"][1].tobytes()[:18], b"\xff" * 18, "last: scales.*finite"),
    ],
)
def test_an_inconsistent_file_is_refused_by_name(old, new, message, tmp_path):
    whole = write(path := tmp_path / "model.gguf", "llama", METADATA, TENSORS).read_bytes()
    path.write_bytes(new.join(whole.rsplit(old, 1)))
    with pytest.raises(ValueError, match=message):
        load(path)
