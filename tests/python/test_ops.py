"""The torch ops under every kind of tracing."""

import io

import pytest
import torch
from oracle import assert_right, dense_of, make_weight
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import nibblemm as nm
from nibblemm.torch import Linear, overlap_launches


@pytest.fixture(autouse=True)
def forget_compilations():
    torch.compiler.reset()


def make_layer(scheme, device, **options):
    bias = torch.randn(70).to(device, torch.bfloat16)
    return Linear(make_weight(scheme, 70, 192, device), bias, **options)


def inputs(m, device, **options):
    return torch.randn(m, 192, dtype=torch.bfloat16, device=device, **options)


def weight_arguments(layer):
    """As a graph records them."""
    x = inputs(2, layer.packed.device)
    graph = make_fx(layer)(x).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.nibblemm.linear.default)
    return layer.packed, *node.args[2:4]


def test_opcheck(device):
    ops, layer = torch.ops.nibblemm, make_layer("w4a4", device)
    weight, x = weight_arguments(layer), inputs(6, device, requires_grad=True)
    pairs, scales = nm.quantize_activations(x, layer.weight, pack=True)
    torch.library.opcheck(ops.linear, (x, *weight, layer.bias))
    torch.library.opcheck(ops.linear, (pairs, *weight, None, scales, torch.float16))
    torch.library.opcheck(ops.dequantize, (*weight, torch.bfloat16))
    torch.library.opcheck(ops.quantize_activations, (x.detach(), *weight, True))


def test_another_packed_layout_is_refused():
    packed, key, version = weight_arguments(make_layer("w8a8", "cpu"))
    with pytest.raises(ValueError, match="export the model again"):
        torch.ops.nibblemm.linear(inputs(2, "cpu"), packed, key, version + 1)
    with pytest.raises(ValueError, match="weight: it has"):
        torch.ops.nibblemm.linear(inputs(2, "cpu"), packed[:-16], key, version)


@pytest.mark.parametrize("scheme", ["w4a16-g64", "w8a8"])
def test_one_compilation_serves_every_m(device, scheme):
    layer, counter = make_layer(scheme, device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for m in (2, 3, 17, 64, 333):
        x = inputs(m, device)
        assert torch.equal(compiled(x), layer(x))
    assert counter.frame_count == 1


def test_inductor_and_its_graphs(device):
    layer = make_layer("w8a8", device)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # a warm-up, a recording, then replays
            x = inputs(6, device)
            assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize("scheme", ["w4a16-g64", "w8a8"])
def test_overlapped_launches_keep_the_bits(device, scheme):
    model = torch.nn.Sequential(*(Linear(make_weight(scheme, 192, 192, device)) for _ in range(4)))
    x = inputs(1, device)
    wanted = model(x)
    overlap_launches(model)
    graph = make_fx(model)(x)
    products = graph.graph.find_nodes(op="call_function", target=torch.ops.nibblemm.linear.default)
    assert [node.args[-1] for node in products] == [nm._native.OVERLAP] * 4
    assert torch.equal(model(x), wanted)
    assert torch.equal(graph(x), wanted)


def test_the_functions_compile_too(device):
    q, k = (make_weight("w4a8", 70, 192, device) for _ in range(2))
    config = nm.configs(q, 6, torch.int8)[0]

    def both(x):
        codes, scales = nm.quantize_activations(x, q)
        return nm.linear(codes, q, None, scales, x.dtype, config) + nm.linear(x, k)

    x = inputs(6, device)
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_m_open_and_survives_a_file(strict):
    model = torch.nn.Sequential(make_layer("nf4-g64", "cpu"))
    shapes = ({0: torch.export.Dim("m")},)
    program = torch.export.export(model, (inputs(4, "cpu"),), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = inputs(33, "cpu")
    assert torch.equal(torch.export.load(file).module()(x), model(x))


def test_a_named_config_reaches_the_library():
    layer = make_layer("w8a8", "cpu", kernel_config="no-such-config")
    for call in (layer, torch.compile(layer, fullgraph=True, backend="eager")):
        with pytest.raises(ValueError, match="no-such-config"):
            call(inputs(2, "cpu"))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("scheme", ["nf4-g64-h32", "w8a8"])
def test_gradients_are_those_of_the_dequantized_layer(device, scheme, compiled):
    layer = make_layer(scheme, device)
    x = inputs(6, device).view(2, 3, 192).requires_grad_()
    grad = torch.randn(2, 3, 70).bfloat16()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    call(x).backward(grad.to(device))
    assert_right(x.grad, grad.double() @ dense_of(layer.weight))
    assert_right(layer.bias.grad, grad.double().sum((0, 1)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_of_x_and_bias_under_checkpointing(reentrant):
    layer, x = make_layer("nf4-g64", "cpu"), inputs(6, "cpu").requires_grad_()
    grad = torch.randn(6, 70).bfloat16()
    checkpoint(layer, x, use_reentrant=reentrant).backward(grad)
    assert_right(x.grad, grad.double() @ dense_of(layer.weight))
    assert_right(layer.bias.grad, grad.double().sum(0))


def test_vmap():
    layer, x = make_layer("w8a8", "cpu"), inputs(6, "cpu").view(2, 3, 192)
    with torch.no_grad():
        assert torch.equal(torch.vmap(layer)(x), layer(x))
