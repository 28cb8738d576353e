"""GGUF's quantized types as weights. test_gguf_files.py checks their values."""

import pickle

import gguf
import numpy as np
import pytest
import torch
from oracle import assert_right, relative_error
from safetensors import safe_open

import nibblemm as nm
from nibblemm.checkpoints._gguf_types import SCHEMES, decode
from nibblemm.torch import Linear
from nibblemm.torch._cuts import column_members, take_columns, take_rows

N, K = 70, 512
OWN = [kind for kind, scheme in SCHEMES.items() if scheme.startswith("q")]


def random_rows(kind, n=N, k=K):
    """Any bytes, but for factors that are finite and of ordinary size."""
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(n).integers(0, 256, (n, k // columns, size), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 8
    else:
        high_bytes = [209] if kind == "Q6_K" else [1, 3] if kind in OWN else [1]
        blocks[..., high_bytes] = blocks[..., high_bytes] & 0x87 | 0x18
    return blocks.reshape(n, -1)


def weight_of(kind, device="cpu"):
    return decode(kind, random_rows(kind), K).to(torch.device(device))


@pytest.mark.parametrize("kind", SCHEMES)
def test_products_are_right(device, kind):
    dense = gguf.dequantize(random_rows(kind), gguf.GGMLQuantizationType[kind])
    w, dense = weight_of(kind, device), torch.from_numpy(dense)
    for m in (1, 20):
        x = torch.randn(m, K, device=device)
        wanted = x.cpu().double() @ dense.double().T
        assert_right(nm.linear(x, w), wanted)
        if not w.scheme.startswith("w8"):
            assert relative_error(nm.linear(x, w, quantize_x="int8"), wanted) < 0.025


@pytest.mark.parametrize("kind", OWN)
def test_the_size_is_near_the_files(kind):
    rows = random_rows(kind, 64, 4096)
    assert decode(kind, rows, 4096).nbytes < 1.06 * rows.nbytes


def test_the_members_give_the_weight_by_the_manuals_formula():
    w = weight_of("Q6_K")
    scales = w.scales() * w.super_scales().float().repeat_interleave(8, 1)
    assert torch.equal((w.codes() - 32.0) * scales.repeat_interleave(16, 1), w.dequantize())
    again = nm.Weight.from_codes(w.codes(), w.scales(), w.scheme, super_scales=w.super_scales())
    assert torch.equal(again.dequantize(), w.dequantize())


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_an_uneven_share_of_the_columns(kind):
    w, part = weight_of(kind), slice(128, K)
    share = nm.Weight.from_codes(scheme=w.scheme, **column_members(w, part))
    assert torch.equal(share.dequantize(), w.dequantize()[:, part])


@pytest.mark.parametrize("kind", ["Q5_1", "Q4_K", "Q6_K"])
def test_they_are_saved_joined_stacked_and_cut(kind, tmp_path):
    w = weight_of(kind)
    dense = w.dequantize()
    nm.save(tmp_path / "w", {"w": w, "stack": nm.stack([w, w])})
    loaded = nm.load(tmp_path / "w", torch.device("cpu"))
    for same in (loaded["w"], loaded["stack"][1], pickle.loads(pickle.dumps(w))):
        assert torch.equal(same.dequantize(), dense)
    nm.save(tmp_path / "w", {"w": w})
    with safe_open(tmp_path / "w", "pt") as file:
        assert file.metadata()["nibblemm.format_version"] == "2"
    assert torch.equal(nm.concat([w, w]).dequantize(), torch.cat([dense, dense]))
    assert torch.equal(take_rows(w, torch.tensor([69, 3])).dequantize(), dense[[69, 3]])
    assert torch.equal(take_columns(w, 3, 4)[0].dequantize(), dense[:, 384:])
    layer = Linear(decode(kind, random_rows(kind)[::-1], K))
    layer.load_state_dict(Linear(w).state_dict())
    assert torch.equal(layer.weight.dequantize(), dense)


def test_refusals():
    with pytest.raises(ValueError, match="q4_k holds GGUF's codes, and has no quantizer"):
        nm.quantize(torch.randn(4, 256), "q4_k")
    with pytest.raises(ValueError, match="cuts inside a super-block of 128"):
        take_columns(weight_of("Q6_K"), 0, 8)
    with pytest.raises(ValueError, match="its rows have 288 bytes, which in Q4_K is not K = 768"):
        decode("Q4_K", random_rows("Q4_K"), 768)
    rows = random_rows("Q4_K")
    rows[2, 146:148] = 0x00, 0x7C
    with pytest.raises(ValueError, match=r"super_scales: element \[2, 5\] is inf"):
        decode("Q4_K", rows, K)


@torch.no_grad()
def test_a_write_makes_the_layer_dense():
    layer = Linear(weight_of("Q4_K"))
    wanted = layer.weight * 3
    with pytest.warns(UserWarning, match="now dense"):
        layer.weight.mul_(3)
    assert torch.equal(layer.weight, wanted)
