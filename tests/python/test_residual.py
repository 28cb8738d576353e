"""nm.linear's `residual`."""

import numpy as np
import pytest
import torch
from oracle import assert_right, dense_of, make_weight

import nibblemm as nm

N, K = 70, 192


def operands(device, leading=(2, 3), dtype=torch.bfloat16):
    return (torch.randn(*leading, size).to(device, dtype) for size in (K, N))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16-g64", "nf4-g64-h32", "fp8-b128"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (130,)])
def test_it_is_added_in_fp32_before_the_one_rounding(device, scheme, dtype, leading):
    w, bias = make_weight(scheme, N, K, device), torch.randn(N, device=device)
    x, residual = operands(device, leading)
    residual = residual.to(dtype)
    config = nm.configs(w, max(x.numel() // K, 1), x.dtype)[0]
    wide = nm.linear(x, w, bias, out_dtype=torch.float32, config=config)
    y = nm.linear(x, w, bias, config=config, residual=residual)
    assert torch.equal(y, (wide + residual).to(x.dtype))


@pytest.mark.parametrize("scheme", ["w4a8", "fp8-b128"])
def test_tall_tiles_add_the_same_however_it_lies(gpu, scheme):
    w = make_weight(scheme, 328, K, gpu)
    x, residual = (torch.randn(300, size, device=gpu).half() for size in (K, 328))
    for config in nm.configs(w, len(x), x.dtype):
        by_tma = nm.linear(x, w, config=config, residual=residual)
        assert torch.equal(by_tma, nm.linear(x, w, config=config, residual=residual.float()))


def test_any_strides_and_codes_and_numpy(device):
    w = make_weight("w4a8", N, K, device)
    x, residual = operands(device, (6,), torch.float32)
    wanted = nm.linear(x, w) + residual
    for strided in (residual.T.contiguous().T, residual.repeat_interleave(2, 1)[:, ::2]):
        assert torch.equal(nm.linear(x, w, residual=strided), wanted)
    row = residual[:1].expand(6, N)
    assert torch.equal(nm.linear(x, w, residual=row), nm.linear(x, w) + row)
    codes, scales = nm.quantize_activations(x, w)
    assert torch.equal(nm.linear(codes, w, x_scales=scales, residual=residual), wanted)
    y = nm.linear(x.cpu().numpy(), w.to("cpu"), residual=residual.cpu().numpy())
    assert np.array_equal(y, wanted.cpu().numpy())


@pytest.mark.parametrize("tracked", [False, True])
def test_a_wrong_one_is_refused_by_name(device, tracked):
    w = make_weight("w4a16-g64", N, K, device)
    x, right = operands(device)
    x.requires_grad_(tracked)
    wrong = [right[0], right[..., 1:], right.reshape(3, 2, N), right.reshape(6, N), right[0, 0]]
    wrong += [right.double(), right.int(), right.to("meta")]
    wrong += [right.cpu()] if device.type == "cuda" else []
    for residual in wrong:
        with pytest.raises((TypeError, ValueError), match=r"^residual"):
            nm.linear(x, w, residual=residual)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(device, compiled):
    w, bias = make_weight("nf4-g64", N, K, device), torch.randn(N, device=device)
    x, residual = operands(device)
    residual = residual.float()
    grad = torch.randn(2, 3, N).bfloat16()

    def block(x, residual):
        return nm.linear(x, w, bias, residual=residual)

    call = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    y = call(x.requires_grad_(), residual.requires_grad_())
    assert torch.equal(y, block(x.detach(), residual.detach()))
    y.backward(grad.to(device))
    assert_right(x.grad, grad.double() @ dense_of(w))
    assert torch.equal(residual.grad.cpu(), grad.float())
    assert call(x.detach(), residual).requires_grad


def test_vmap_and_func_grad():
    w = make_weight("w8a8", N, K, "cpu")
    x, residual = operands("cpu", dtype=torch.float32)

    def block(x, residual):
        return nm.linear(x, w, residual=residual)

    assert torch.equal(torch.vmap(block)(x, residual), block(x, residual))
    shared = torch.vmap(block, (0, None))(x, residual[0])
    assert torch.equal(shared, block(x, residual[0].expand_as(residual)))
    grad = torch.func.grad(lambda r: block(x, r).square().sum())(residual)
    assert torch.equal(grad, 2 * block(x, residual))


def test_tune_takes_its_name(device):
    w = make_weight("w8a8", N, K, device)
    assert nm.tune(w, 3, seconds=0.01, operands=["bias", "residual"]) in nm.configs(w, 3)
    with pytest.raises(ValueError, match="operands holds 'residuals'"):
        nm.tune(w, 3, operands=["residuals"])
