"""nm.quantize's `hessian`."""

import numpy as np
import pytest
import torch

import nibblemm as nm
from nibblemm import _rounding

N, K = 40, 192
SCHEMES = ["w4a8", "w4a4-h64", "w4a8-g32", "w8a8", "fp8", "fp8-b128", "fp8a16-g64", "w2a16-g32-zp"]
SCHEMES += ["w3a16", "w4a16-g128-zp-h32", "nf3-g64", "lut4-g32", "lut2x2-g64", "mxfp4", "nvfp4"]


def samples(rows, k=K):
    """Correlated, with a few large columns. Every call draws from one distribution."""
    fixed = torch.Generator().manual_seed(k)
    mixing = torch.randn(k, k, generator=fixed) / torch.arange(1, k + 1)[:, None] ** 0.7
    return torch.randn(rows, k) @ mixing * (1 + 4 * (torch.arange(k) % 50 == 7))


def error(dense, w, x):
    return float((x.double() @ (w.dequantize().cpu().double() - dense.cpu().double()).T).norm())


def gain(dense, scheme, x, unseen, **options):
    """How many times smaller the error is on other samples."""
    if scheme.startswith("lut"):
        options["table"] = nm.fit_table(dense, scheme, hessian=x.T @ x)
    w = nm.quantize(dense, scheme, hessian=x.T @ x, **options)
    nearest = nm.quantize(dense, scheme, **options)
    assert w._format.key == nearest._format.key
    return error(dense, nearest, unseen) / error(dense, w, unseen)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gains_on_other_samples(device, scheme):
    dense = torch.randn(N, K, device=device).bfloat16()
    assert gain(dense, scheme, samples(2000), samples(500)) > 1.5


@pytest.mark.parametrize("scheme", ["w4a8", "lut3x2", "nvfp4"])
@pytest.mark.parametrize("k", [1, 131])
def test_odd_sizes_and_a_permutation(device, scheme, k):
    dense, perm = torch.randn(3, k, device=device), torch.randperm(k)
    x = samples(1000, k)
    table = nm.fit_table(dense, scheme) if scheme.startswith("lut") else None
    w, nearest = (nm.quantize(dense, scheme, table, perm=perm, hessian=h) for h in (x.T @ x, None))
    assert torch.equal(w.perm().cpu().long(), perm)
    assert error(dense, w, x) <= error(dense, nearest, x) * (0.8 if k > 1 else 1.001)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_any_size_of_weights_and_samples(size):
    x = samples(2000).double() * size
    assert gain(torch.randn(N, K) * size, "w4a16-g64", x, x) > 1.5


def test_the_largest_fp16_weights_stay_finite():
    dense, x = (torch.randn(N, K) * 4e4).clamp(-65504, 65504).half(), samples(500)
    assert nm.quantize(dense, "nf4-g32", hessian=x.T @ x).dequantize("float16").isfinite().all()


@pytest.mark.parametrize(
    "kind", ["one row", "few rows", "dead columns", "copies", "zeros", "white"]
)
@pytest.mark.parametrize("scheme", ["w4a16-g64", "w4a8-h64"])
def test_poor_samples_do_no_harm(scheme, kind):
    x, unseen = samples(2000), samples(2000)
    x = {
        "one row": x[:1],
        "few rows": x[: K // 3],
        "dead columns": x * (torch.arange(K) % 3 > 0),
        "copies": x[:20].repeat(100, 1),
        "zeros": x * 0,
        "white": torch.randn(K // 2, K),
    }[kind]
    assert (
        gain(torch.randn(N, K), scheme, x, torch.randn(2000, K) if kind == "white" else unseen) >= 1
    )


def test_numpy_and_stacks():
    dense, xs = np.random.randn(2, N, K).astype("f2"), [samples(1000), samples(1000).flip(1)]
    hessians = np.stack([(x.T @ x).numpy() for x in xs])
    w, shared = (
        nm.quantize(dense, "w4a8", x_scale=0.5, hessian=h) for h in (hessians, hessians[0])
    )
    assert np.array_equal(w[0].codes(), shared[0].codes())
    assert w.x_scale().tolist() == [[0.5], [0.5]]
    own, others = (
        np.linalg.norm((s[1].dequantize() - dense[1]) @ xs[1].numpy().T) for s in (w, shared)
    )
    assert own < others / 1.5


def test_autocast_and_gradients_change_nothing():
    dense, x = torch.randn(N, K), samples(500)
    hessian = x.T @ x
    wanted, before = nm.quantize(dense, "nf4-g64", hessian=hessian), hessian.clone()
    with torch.autocast("cpu"):
        w = nm.quantize(dense.requires_grad_(), "nf4-g64", hessian=hessian.requires_grad_())
    assert torch.equal(w.dequantize(), wanted.dequantize())
    assert torch.equal(hessian, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hessian": torch.eye(K - 1)}, "hessian has the shape"),
        ({"hessian": torch.eye(K).half()}, "must be float32 or float64"),
        ({"hessian": torch.eye(K) * torch.nan}, "must be finite"),
        ({"hessian": -torch.eye(K)}, "no negative value"),
        ({"hessian": 2 - torch.eye(K)}, "negative eigenvalue"),
        ({"hessian": [[1.0]]}, "^hessian is a list"),
        ({"hessian": torch.eye(K), "importance": torch.ones(K)}, "not both"),
    ],
)
def test_a_wrong_one_is_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nm.quantize(torch.randn(N, K), "w4a8", **options)


@pytest.mark.parametrize("scheme", ["w4a16-g32-zp", "fp8-b128", "nvfp4"])
def test_slabs_of_rows_are_as_good_as_the_whole(scheme, monkeypatch):
    dense, x = torch.randn(300, K), samples(1000)
    whole = error(dense, nm.quantize(dense, scheme, hessian=x.T @ x), x)
    monkeypatch.setattr(_rounding, "_SLAB_WEIGHTS", 1)
    found = error(dense, nm.quantize(dense, scheme, hessian=x.T @ x), x)
    assert found == pytest.approx(whole, rel=0.01)
