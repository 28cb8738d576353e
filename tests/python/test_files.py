import json
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import SCHEMES, assert_same_weight, bits_of, make_weight
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import nibblemm as nm

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_every_scheme_survives_a_file_with_the_same_bytes(device, path):
    weights = {s: make_weight(s, 133, 288, device, perm=torch.randperm(288)) for s in SCHEMES}
    weights["a.scale"] = make_weight("w8a8", 3, 5, device, x_scale=0.5)
    nm.save(path, weights)
    loaded = nm.load(path, device)
    assert loaded.keys() == weights.keys()
    for name, w in weights.items():
        assert loaded[name].device == device
        assert_same_weight(loaded[name], w)
    first = path.read_bytes()
    nm.save(str(path), nm.load(path))  # through NumPy, on the CPU
    assert path.read_bytes() == first


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([scheme for scheme in SCHEMES if "-h" not in scheme]),
    st.integers(1, 200),
    st.integers(1, 300),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.text(st.characters(codec="utf-8"), min_size=1),
)
def test_any_codes_survive_packing_and_a_file(tmp_path_factory, scheme, n, k, dtype, name):
    like = make_weight(scheme, n, k, scale_dtype=dtype, perm=torch.randperm(k))
    levels = 2 ** bits_of(scheme)
    codes = torch.randint(levels, (n, k), dtype=torch.uint8)
    if scheme.startswith("fp8"):
        codes[codes & 127 == 127] = 0  # NaN
    scales = torch.randn_like(like.scales())
    zeros = None if like.zeros() is None else torch.randint_like(like.zeros(), levels)
    w = nm.Weight.from_codes(codes, scales, scheme, zeros, like.table(), like.perm())
    path = tmp_path_factory.getbasetemp() / "any.safetensors"
    nm.save(path, {name: w})
    loaded = nm.load(path, torch.device("cpu"))[name]
    assert torch.equal(loaded.codes(), codes)
    assert torch.equal(loaded.scales(), scales)
    assert zeros is None or torch.equal(loaded.zeros(), zeros)
    assert_same_weight(loaded, w)


@pytest.mark.parametrize("scheme", ["w2a16-zp", "w3a16-zp", "w4a16-zp", "w8a16-zp"])
def test_another_reader_finds_the_documented_layout(path, scheme):
    w = make_weight(scheme, 5, 13)
    nm.save(path, {"w": w})
    with safe_open(path, "pt") as file:
        assert file.metadata() == {
            "nibblemm.format_version": "1",
            "w.scheme": scheme,
            "w.members": "codes scales zeros",
            "w.n": "5",
            "w.k": "13",
        }
    tensors, bits = load_file(path), bits_of(scheme)
    assert tensors.keys() == {"w.codes", "w.scales", "w.zeros"}
    assert tensors["w.codes"].shape == (5, -(-13 * bits // 8))
    for stream, codes in zip(tensors["w.codes"].tolist(), w.codes().tolist(), strict=True):
        wanted = sum(code << bits * k for k, code in enumerate(codes))
        assert int.from_bytes(bytes(stream), "little") == wanted
    assert torch.equal(tensors["w.scales"], w.scales())
    assert torch.equal(tensors["w.zeros"], w.zeros())


def test_a_version_1_file_loads_for_ever():
    weights = nm.load(FIXTURES / "weights-v1.safetensors")
    wanted = load_file(FIXTURES / "weights-v1-dense.safetensors")
    assert weights.keys() == wanted.keys()
    for name, w in weights.items():
        np.testing.assert_array_equal(w.dequantize(), wanted[name].numpy())


def test_a_header_of_odd_length(path):
    w = make_weight("nf4-g32", 5, 64)
    nm.save(path, {"w": w})
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end])).encode()
    header += b" " * (1 - len(header) % 2)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    assert_same_weight(nm.load(path, torch.device("cpu"))["w"], w)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nibblemm.format_version", "3", "format version is 3"),
        ("nibblemm.format_version", None, "not a nibblemm file"),
        ("w.scheme", "w5a16", "'w'.*w5a16"),
        ("w.scheme", "w4a16-g32-zp-sparse", "'w'.*sparse"),
        ("w.scheme", "w4a16-g32", "'w'.*zeros"),
        ("w.scheme", None, "w.scheme"),
        ("w.k", "128", "'w'.*codes"),
        ("w.n", "9" * 30, "'w'.*out of range"),
        ("w.n", None, "'w'.*n as ''"),
        ("w.codes", None, "'w'.*codes"),
        ("w.zeros", None, "'w'.*zeros"),
        ("w.scales", None, "'w'.*scales"),
        ("w.scales", torch.ones(5, 1), "'w'.*scales"),
        ("w.scales", torch.full((5, 2), torch.nan), "'w'.*scales"),
        ("w.scales", torch.ones(5, 2).double(), "w.scales is F64"),
        ("w.perm", torch.zeros(64, dtype=torch.int32), "'w'.*perm"),
        ("w.low_rank", torch.ones(2), "w.low_rank"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_by_name(path, name, value, message):
    nm.save(path, {"w": make_weight("w4a16-g32-zp", 5, 64)})
    with safe_open(path, "pt") as file:
        entries = file.metadata() | load_file(path) | {name: value}
    tensors = {key: entry.clone() for key, entry in entries.items() if torch.is_tensor(entry)}
    save_file(tensors, path, {key: e for key, e in entries.items() if isinstance(e, str)})
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        nm.load(path)


def test_a_short_or_absent_file(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        nm.load(path)
    nm.save(path, {"w": make_weight("w4a8", 5, 64)})
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not a safetensors file"):
        nm.load(path)


@pytest.mark.parametrize("member", ["perm", "x_scale"])
def test_a_file_that_lost_a_member_is_refused(path, member):
    nm.save(path, {"w": make_weight("w8a8", 5, 64, perm=torch.randperm(64), x_scale=0.5)})
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), load_file(path)
    save_file({k: t.clone() for k, t in tensors.items() if k != f"w.{member}"}, path, metadata)
    with pytest.raises(ValueError, match=f"w.{member} is missing"):
        nm.load(path)


def test_a_failed_save_leaves_the_old_file(path):
    w = make_weight("w4a8", 5, 64)
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=r"weights\['b'\]"):
        nm.save(path, {"a": w, "b": torch.ones(2)})
    with pytest.raises(ValueError, match="meta"):
        nm.save(path, {"a": w, "b": w.to("meta")})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))  # as a full disk would
    try:
        with pytest.raises(OSError, match=f"too large.*{path.name}"):
            nm.save(path, {"a": w})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_a_save_replaces_nothing_but_a_file(path):
    weights = {"w": make_weight("w4a8", 5, 64)}
    os.mkfifo(path)
    with pytest.raises(OSError, match=f"Not a regular file.*{path.name}"):
        nm.save(path, weights)
    with pytest.raises(NotADirectoryError, match="inside"):
        nm.save(path / "inside", weights)
    assert path.is_fifo()
    assert list(path.parent.iterdir()) == [path]


def test_a_save_keeps_the_protection_of_the_file(path):
    weights = {"w": make_weight("w4a8", 5, 64)}
    path.touch(0o600)
    nm.save(path, weights)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=f"read-only.*{path.name}"):
        nm.save(path, {})
    assert nm.load(path).keys() == {"w"}
