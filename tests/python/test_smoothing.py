"""A factor for each column of X. `nibblemm check` compares its kernels with the reference."""

import copy
import pickle

import pytest
import torch
from oracle import relative_error
from safetensors import safe_open
from tiny_models import IDS, from_pretrained, mixture, stacks_of

import nibblemm as nm
from nibblemm.torch import Linear, quantize_model
from nibblemm.torch._cuts import take_columns

N, K = 48, 128
SIZES = 1 + 60.0 * (torch.arange(K) % 40 == 3)
FACTORS = SIZES**-0.5


@pytest.mark.parametrize("scheme", ["w4a4", "w4a8-g32", "w8a8-h64", "fp8", "fp8-b128"])
def test_it_is_a_product_of_scaled_operands(device, scheme):
    dense, x = torch.randn(N, K, device=device), torch.randn(9, K, device=device)
    factors = FACTORS.to(device)
    w, scaled = (
        nm.quantize(dense, scheme, smoothing=FACTORS),
        nm.quantize(dense * (1 / factors), scheme),
    )
    assert torch.equal(w.smoothing(), factors)
    assert torch.equal(w.dequantize(), scaled.dequantize() * factors)
    assert torch.equal(nm.linear(x, w), nm.linear(x * factors, scaled))
    codes, scales = nm.quantize_activations(x, w)
    assert torch.equal(nm.linear(codes, w, x_scales=scales), nm.linear(x, w))


def test_it_tames_large_columns_with_a_hessian_too():
    dense, x = torch.randn(N, K), torch.randn(2000, K) @ torch.randn(K, K) * SIZES
    errors = [
        relative_error(nm.linear(x, nm.quantize(dense, "w4a4-h64", **options)), x @ dense.T)
        for options in (
            {"hessian": x.T @ x},
            {"smoothing": FACTORS},
            {"smoothing": FACTORS, "hessian": x.T @ x},
        )
    ]
    assert errors[2] < 0.8 * errors[0]
    assert errors[2] < errors[1]


def test_files_pickles_joins_and_cuts_keep_it(tmp_path):
    w = nm.quantize(torch.randn(N, K), "w8a8-h32", smoothing=FACTORS)
    nm.save(tmp_path / "w", {"w": w})
    assert safe_open(tmp_path / "w", "pt").metadata()["nibblemm.format_version"] == "2"
    loaded = nm.load(tmp_path / "w", torch.device("cpu"))["w"]
    for same in (loaded, pickle.loads(pickle.dumps(w)), nm.stack([w, w])[1], Linear(w).weight):
        assert torch.equal(same.dequantize(), w.dequantize())
    assert torch.equal(nm.concat([w, w]).dequantize()[N:], w.dequantize())
    assert torch.equal(take_columns(w, 1, 2)[0].dequantize(), w.dequantize()[:, K // 2 :])
    with pytest.raises(ValueError, match="smoothing"):
        nm.concat([w, nm.quantize(torch.randn(N, K), "w8a8-h32", smoothing=FACTORS / 2)])


def test_calibration_smooths_w4a4_experts_too(tmp_path):
    model = mixture("mixtral", num_local_experts=16)
    report = quantize_model(model, "w4a4-h32", calibration=[IDS[:, :2]])
    assert "the samples never reach it" in report.poorly_calibrated.values()
    assert all(w.smoothing() is not None for w in stacks_of(model).values())
    attention = copy.deepcopy(model.model.layers[0].self_attn)
    assert nm.concat([attention.q_proj.weight, attention.k_proj.weight]).smoothing().max() == 1
    model.save_pretrained(tmp_path)
    assert torch.equal(from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("nf4", {}, "does not quantize activations"),
        ("w8a8", {"perm": torch.arange(K)}, "not both"),
        ("w8a8", {"smoothing": FACTORS[1:]}, "it must be"),
        ("w8a8", {"smoothing": FACTORS * 2}, "element 0 is 2"),
        ("w8a8", {"smoothing": FACTORS * 0}, "element 0 is 0"),
    ],
)
def test_refusals(scheme, options, message):
    with pytest.raises(ValueError, match=f"smoothing.*{message}"):
        nm.quantize(torch.randn(N, K), scheme, **{"smoothing": FACTORS} | options)
