"""`quantize_x`, and `quantize_inputs`."""

import copy

import numpy as np
import pytest
import torch
from oracle import in_code_basis, make_weight, relative_error
from test_sparse import half_pruned
from tiny_models import IDS, mixture, tiny

import nibblemm as nm
from nibblemm._torch.places import has_fp8_cores
from nibblemm.torch import quantize_inputs, quantize_model, use_sparsity

N, K = 72, 416
SCHEMES = [
    "w4a16-g128",
    "w4a16-g32-zp",
    "w4a8-g64",
    "w3a16",
    "nf4-g64",
    "lut2-g32",
    "mxfp4",
    "nvfp4",
]
TWINS = {"int8": "w8a8", "fp8": "fp8"}


@pytest.fixture(params=TWINS)
def kind(request, device):
    if request.param == "fp8" and device.type == "cuda" and not has_fp8_cores(device):
        pytest.skip("no fp8")
    return request.param


def row_codes(x, kind):
    return nm.quantize_activations(x, make_weight(TWINS[kind], 1, x.shape[-1], x.device))


def assert_within_rounding(got, dense, kind):
    """The manual's bound on each weight."""
    reach = dense.abs().amax(1, keepdim=True)
    bound = reach / 100 if kind == "int8" else dense.abs() / 16 + reach / 400
    assert ((got - dense).abs() <= bound).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_x_is_quantized_as_in_the_8_bit_schemes(device, kind, scheme):
    w, x = make_weight(scheme, N, K, device), torch.randn(2, 9, K, device=device)
    codes, scales = row_codes(x, kind)
    y = nm.linear(x, w, quantize_x=kind)
    assert torch.equal(y, nm.linear(codes, w, x_scales=scales, quantize_x=kind))
    wanted = (codes.double() * scales) @ w.dequantize().double().T
    assert relative_error(y, wanted) < (0.015 if kind == "int8" else 0.04)
    assert scheme.startswith("w4a8") or not torch.equal(y, nm.linear(x, w))


@pytest.mark.parametrize("scheme", ["w4a16-g32", "w4a8-g32", "nf4-g32"])
def test_scales_that_differ_a_thousandfold_or_are_negative_or_zero(device, kind, scheme):
    factors = torch.tensor([1, -1, 0, 1e-3, -1e-3])[torch.randint(5, (N, K // 32))]
    factors[0], factors[1] = 0, 1e-3
    codes = torch.randint(16, (N, K), dtype=torch.uint8)
    codes[:, ::32] = 0  # the farthest
    w = nm.Weight.from_codes(codes, factors * torch.logspace(-9, 9, N)[:, None], scheme).to(device)
    identity = row_codes(torch.eye(K, device=device), kind)
    y = nm.linear(identity[0], w, x_scales=1 / identity[0].float().amax(1), quantize_x=kind)
    assert_within_rounding(y.T.cpu().double(), in_code_basis(w), kind)


def test_a_rotation_and_a_permutation(device):
    w = make_weight("w4a16-g32-h32", N, K, device, perm=torch.randperm(K))
    x = torch.randn(5, K, device=device)
    assert relative_error(nm.linear(x, w, quantize_x="int8"), x @ w.dequantize().T) < 0.02


def test_numpy():
    w = nm.quantize(np.random.default_rng(0).normal(size=(N, K)).astype(np.float32), "nf4-g64")
    x = torch.randn(3, K)
    codes, scales = row_codes(x, "fp8")
    y = nm.linear(codes.view(torch.uint8).numpy(), w, None, scales.numpy(), quantize_x="fp8")
    assert np.array_equal(y, nm.linear(x.numpy(), w, quantize_x="fp8"))


@pytest.mark.parametrize("scheme", ["w8a16", "fp8", "w4a4", "w4a8", "lut4x2-g64", "w4a16-g32-s24"])
def test_a_scheme_that_cannot_take_it_is_refused_by_name(scheme):
    with pytest.raises(ValueError, match=f"quantize_x: {scheme} cannot take it, since"):
        nm.linear(torch.ones(2, K), make_weight(scheme, N, K), quantize_x="int8")


def test_other_refusals():
    w, x = make_weight("w4a8-g64", N, K, x_scale=0.1), torch.ones(2, K)
    with pytest.raises(ValueError, match="x_scale is for int8"):
        nm.linear(x, w, quantize_x="fp8")
    for wrong in ("int4", True, ""):
        with pytest.raises(ValueError, match="'int8', 'fp8' or None"):
            nm.linear(x, w, quantize_x=wrong)
    long = make_weight("w4a16-g128", 1, 1 << 17)
    with pytest.raises(ValueError, match="could wrap"):
        nm.linear(torch.ones(1, 1 << 17), long, quantize_x="int8")


def test_tuning(device):
    w, x = make_weight("nf4-g64", 88, K, device), torch.randn(3, K, device=device)
    name = nm.tune(w, 3, x.dtype, quantize_x="int8")
    assert name in nm.configs(w, 3, x.dtype, quantize_x="int8")
    y = nm.linear(x, w, config=name, quantize_x="int8")
    assert torch.equal(y, nm.linear(x, w, quantize_x="int8"))


def test_experts(device):
    gate_up, down = (
        nm.quantize(torch.randn(3, n, k, device=device), "w4a16-g32")
        for n, k in ((128, 96), (96, 64))
    )
    x, ids = torch.randn(6, 96, device=device), torch.tensor([0, 0, 1, 2, 2, 2], device=device)
    ends = torch.tensor([2, 3, 6], device=device)
    hidden = nm.grouped_linear(x, gate_up, ends, activation="silu", gated=True, quantize_x="int8")
    wanted = nm.grouped_linear(hidden, down, ends, quantize_x="int8")
    y = nm.moe(x, gate_up, down, ids[:, None], x.new_ones(6, 1), quantize_x="int8")
    assert torch.equal(y, wanted)
    assert torch.equal(y[2:3], nm.linear(hidden[2:3], down[1], quantize_x="int8"))


def layers(device):
    model = torch.nn.Sequential(torch.nn.Linear(K, N), torch.nn.Linear(N, 8)).to(device)
    quantize_model(model, {"0": "w4a16-g32", "1": "w8a16"})
    return model


@torch.no_grad()
@pytest.mark.parametrize("fast", [False, True])
def test_fp8_inputs_may_accumulate_fast(device, fast):
    if device.type == "cuda" and not has_fp8_cores(device):
        pytest.skip("needs fp8 tensor cores")
    model, x = layers(device), torch.randn(6, K, device=device)
    quantize_inputs(model, "fp8", min_rows=6, fast_accumulation=fast)
    w, bias = model[0].weight, model[0].bias
    assert torch.equal(model[0](x), nm.linear(x, w, bias, quantize_x="fp8", fast_accumulation=fast))
    assert torch.equal(model[0](x[:5]), nm.linear(x[:5], w, bias))


@torch.no_grad()
def test_only_calls_with_enough_rows_change(device):
    model = layers(device)
    state, layer, x = (
        copy.deepcopy(model.state_dict()),
        model[0],
        torch.randn(2, 3, K, device=device),
    )
    assert quantize_inputs(model, "int8", min_rows=6) == ["0"]
    assert torch.equal(layer(x), nm.linear(x, layer.weight, layer.bias, quantize_x="int8"))
    assert torch.equal(layer(x[:1]), nm.linear(x[:1], layer.weight, layer.bias))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    quantize_inputs(model, None)
    assert torch.equal(layer(x), nm.linear(x, layer.weight, layer.bias))


def test_one_compiled_graph_serves_both_ways_and_gives_gradients(device):
    model, graphs = layers(device), []
    quantize_inputs(model, min_rows=6)
    torch.compiler.reset()
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for rows in (3, 9):
        x = torch.randn(rows, K, device=device, requires_grad=True)
        assert torch.equal(compiled(x), model(x))
        assert torch.autograd.grad(compiled(x).sum(), x)[0].abs().min() > 0
    assert len(graphs) == 1


@torch.no_grad()
@pytest.mark.parametrize("is_mixture", [False, True])
def test_models(device, is_mixture):
    model, ids = (mixture("mixtral") if is_mixture else tiny("llama")).to(device), IDS.to(device)
    quantize_model(model, {"*.experts.*" if is_mixture else "*": "nf4-g32"})
    exact = model(ids).logits
    quantize_inputs(model)
    assert torch.equal(model(ids).logits, exact)
    quantize_inputs(model, min_rows=0)
    assert 0 < relative_error(model(ids).logits, exact) < 0.05


@torch.no_grad()
@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_layer_whose_new_scheme_cannot_take_it_runs_without(is_mixture):
    model = half_pruned(mixture("mixtral") if is_mixture else tiny("llama"), "down_proj")
    quantize_model(model, {"*.experts.*" if is_mixture else "*down_proj": "w4a16-g32"})
    exact = model(IDS).logits
    quantize_inputs(model, min_rows=np.int32(0))
    assert use_sparsity(model)
    assert relative_error(model(IDS).logits, exact) < 1e-6


def test_a_model_that_cannot_take_it():
    model = layers("cpu")
    with pytest.raises(ValueError, match="w8a16 cannot take it"):
        quantize_inputs(model[1])
    with pytest.raises(ValueError, match="no quantized layer"):
        quantize_inputs(torch.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="min_rows is -1"):
        quantize_inputs(model, min_rows=-1)
