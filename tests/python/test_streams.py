"""CUDA streams and graphs."""

import pytest
import torch
from oracle import assert_right, make_weight, product

import nibblemm as nm
from nibblemm.torch import Linear


def randn(*shape, device):
    return torch.randn(shape).to(device, torch.bfloat16)


def as_codes(x):
    return x.view(torch.uint8)[:, ::2]


def copy_of(w, x):
    """`w` again, with bytes that depend on `x` having been written."""
    return nm._weight.wrap(w._format, w._packed * x.any())


CALLS = {
    "linear": lambda x, w: nm.linear(x, w),
    "Linear": lambda x, w: Linear(w)(x),
    "quantize_activations": lambda x, w: nm.quantize_activations(x, w)[0],
    "quantize": lambda x, w: nm.quantize(x, "w8a8").codes(),
    "fit_table": lambda x, w: nm.fit_table(x, "lut2"),
    "from_codes": lambda x, w: nm.Weight.from_codes(as_codes(x), x[:, 0], "w8a8").codes(),
    "concat": lambda x, w: nm.concat([w, copy_of(w, x)]).codes(),
    "codes": lambda x, w: copy_of(w, x).codes(),
    "dequantize": lambda x, w: copy_of(w, x).dequantize(),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_follows_the_current_stream(gpu, call):
    source, w = randn(70, 192, device=gpu), make_weight("w8a8", 70, 192, gpu)
    wanted, x = call(source, w), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        call(x, w)  # allocating for a new stream would wait out the delay
        torch.cuda._sleep(100_000_000)
        got = call(x.copy_(source), w)
    torch.cuda.synchronize()
    assert torch.equal(got, wanted)


@pytest.mark.parametrize("scheme", ["w4a16-g32", "w4a8-g32"])
def test_a_graph_captures_the_first_call_and_outlives_larger_ones_and_a_reload(gpu, scheme):
    layer, x = Linear(make_weight(scheme, 70, 192, gpu)), randn(6, 192, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))

    layer(randn(4096, 192, device=gpu))
    other = Linear(make_weight(scheme, 70, 192, gpu))
    layer.load_state_dict(other.state_dict())
    torch.cuda.empty_cache()
    graph.replay()
    assert torch.equal(y, other(x))


def test_two_streams_share_a_weight(gpu):
    w = make_weight("w4a8", 520, 1024, gpu)
    sides = []
    for m in (1, 4096):
        x = randn(m, 1024, device=gpu)
        wanted = nm.linear(x, w)
        assert_right(wanted, product(x, w))
        sides.append((torch.cuda.Stream(), x, wanted, torch.zeros_like(wanted, dtype=torch.bool)))
    torch.cuda.synchronize()
    for _ in range(1000):
        for stream, x, wanted, ever_wrong in sides:
            with torch.cuda.stream(stream):
                ever_wrong |= nm.linear(x, w) != wanted
    torch.cuda.synchronize()
    assert not any(side[-1].any() for side in sides)


def test_a_stage_is_not_refilled_while_it_is_read(gpu):
    """mma.sync on a short ring. Without a fence, one run in 60 of such a kernel was wrong."""
    if torch.cuda.get_device_capability(gpu)[0] != 9:
        pytest.skip("only Hopper loads by TMA")
    w = nm.quantize(randn(8192, 8192, device=gpu), "w8a8")
    config = "mma-m8-n128-g1x4-c1-k1"
    x = randn(64, 8192, device=gpu)
    wanted = nm.linear(x, w)
    ever_wrong = torch.zeros_like(wanted, dtype=torch.bool)
    for _ in range(2000):
        ever_wrong |= nm.linear(x, w, config=config) != wanted
    assert not ever_wrong.any()
