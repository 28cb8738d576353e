"""nm.linear's `activation` and `gated`."""

import numpy as np
import pytest
import torch
from oracle import make_weight
from torch.nn import functional

import nibblemm as nm

K = 192
FUNCTIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x) ** 2,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def expected(sums, activation, gated):
    gate, up = sums.double().chunk(2, -1) if gated else (sums.double(), 1)
    return (FUNCTIONS[activation](gate) * up).float()


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize(("n", "gated"), [(70, False), (70, True), (256, True)])
def test_it_takes_the_sums_in_fp32_and_the_residual_comes_last(device, activation, n, gated):
    w, bias = make_weight("w8a8", n, K, device), torch.randn(n, device=device)
    x = torch.randn(2, 35, K, device=device).bfloat16()
    wanted = expected(nm.linear(x, w, bias, out_dtype=torch.float32), activation, gated)
    residual = torch.randn_like(wanted).half()
    how = {"activation": activation, "gated": gated, "residual": residual}
    wide = nm.linear(x, w, bias, out_dtype=torch.float32, **how)
    torch.testing.assert_close(wide, wanted + residual, rtol=1e-5, atol=1e-5)
    assert torch.equal(nm.linear(x, w, bias, **how), wide.bfloat16())


def test_joined_weights_in_numpy():
    gate, up = (nm.quantize(np.random.randn(40, K).astype("f4"), "nf4-g64") for _ in range(2))
    x = np.random.randn(3, K).astype("f4")
    y = nm.linear(x, nm.concat([gate, up]), activation="relu", gated=True)
    wanted = nm.linear(x, gate).clip(0) * nm.linear(x, up)
    np.testing.assert_allclose(y, wanted, rtol=1e-4, atol=1e-3)
    assert nm.linear(x[:0], nm.concat([gate, up]), gated=True).shape == (0, 40)


def test_each_expert_is_gated(device):
    w = nm.quantize(torch.randn(3, 128, K, device=device) / 8, "w4a8")
    x, ends = torch.randn(20, K, device=device), torch.tensor([4, 4, 17], device=device)
    bias = torch.randn(3, 128, device=device)
    y = nm.grouped_linear(x, w, ends, bias, activation="silu", gated=True)
    wanted = expected(nm.grouped_linear(x, w, ends, bias), "silu", True)
    torch.testing.assert_close(y, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_gradients(device, activation, compiled):
    w = make_weight("w8a8", 128, K, device)
    x, residual = (torch.randn(5, size, device=device, requires_grad=True) for size in (K, 64))

    def block(x):
        return nm.linear(x, w, activation=activation, gated=True, residual=residual)

    torch.compiler.reset()
    call = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    y, wanted = call(x), expected(nm.linear(x, w), activation, True) + residual
    with torch.no_grad():
        torch.testing.assert_close(call(x), y, rtol=1e-5, atol=1e-5)
    grads = (torch.autograd.grad(each.square().sum(), (x, residual)) for each in (y, wanted))
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_tuning_and_preparing_take_them(device):
    w, how = make_weight("w4a16-g64", 256, K, device), {"activation": "relu2", "gated": True}
    nm.prepare([w], 2, **how)
    assert nm.tune(w, 9, seconds=0.05, operands=["residual"], **how) in nm.configs(w, 9, **how)


@pytest.mark.parametrize("tracked", [False, True])
def test_what_does_not_fit_is_refused_by_name(device, tracked):
    x = torch.randn(3, K, device=device, requires_grad=tracked)
    even, odd = (make_weight("w4a8", n, K, device) for n in (64, 65))
    with pytest.raises(ValueError, match=r"^gated: N is 65"):
        nm.linear(x, odd, gated=True)
    for unknown in ("swish", functional.silu, ""):
        with pytest.raises(ValueError, match=r"^activation is .*relu, relu2, silu"):
            nm.linear(x, even, activation=unknown)
    with pytest.raises(ValueError, match=r"^residual .* must be \(3, 32\)"):
        nm.linear(x, even, gated=True, residual=torch.zeros(3, 64, device=device))
