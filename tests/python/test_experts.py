"""Stacks, grouped_linear and moe."""

import copy
import pickle

import numpy as np
import pytest
import torch
from oracle import relative_error
from safetensors import safe_open
from torch.nn import functional

import nibblemm as nm

E, HIDDEN, INNER = 5, 136, 72
ACTIVATIONS = {
    "silu": functional.silu,
    "relu": functional.relu,
    "relu2": lambda x: x.relu() ** 2,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def dtype_on(device):
    return torch.float16 if device.type == "cuda" else torch.float32


def tolerance(device):
    return 3e-3 if device.type == "cuda" else 1e-5


def stacks(device, scheme="w4a16-g32", gated=True, experts=E, hidden=HIDDEN, inner=INNER):
    shapes = (experts, inner * (1 + gated), hidden), (experts, hidden, inner)
    return [nm.quantize(torch.randn(shape, device=device) / 8, scheme) for shape in shapes]


def routed(device, tokens=9, k=3, experts=E, hidden=HIDDEN):
    """With repeated ids, and some that name no expert."""
    x = torch.randn(tokens, hidden, device=device).to(dtype_on(device))
    ids = torch.randint(-1, experts + 1, (tokens, k), device=device)
    return x, ids, torch.rand(tokens, k, device=device)


def expected(x, gate_up, down, ids, weights, gate=None, biases=(None, None), on_input=False):
    """Token by token, in float64."""
    first, second = (w.dequantize().double() for w in (gate_up, down))
    gate = gate or (lambda h: functional.silu(h.chunk(2)[0]) * h.chunk(2)[1])
    rows = []
    for token, picks, factors in zip(x.double(), ids.tolist(), weights.double(), strict=True):
        rows.append(token * 0)
        for e, factor in zip(picks, factors, strict=True):
            if 0 <= e < len(first):
                shifts = [0 if bias is None else bias[e].double() for bias in biases]
                h = gate(first[e] @ (token * factor if on_input else token) + shifts[0])
                rows[-1] = rows[-1] + (second[e] @ h + shifts[1]) * (1 if on_input else factor)
    return torch.stack(rows)


def own_trailers(scheme, dense):
    experts, _, k = dense.shape
    options = {"perm": torch.rand(experts, k).argsort()}
    if scheme.startswith("lut"):
        options["table"] = nm.fit_table(dense, scheme)
    if scheme == "w8a8":
        options["x_scale"] = torch.rand(experts, 1) / 30 + 0.01
    return options


@pytest.mark.parametrize(
    "scheme", ["w4a16-g32-zp", "lut4-g64", "lut2x2", "nf3", "w8a8", "fp8-b128"]
)
def test_each_expert_of_a_stack_is_the_weight_that_it_would_be_alone(device, scheme, tmp_path):
    dense = torch.randn(3, 70, 136, device=device)
    dense[1] = dense[1].tanh() * 30
    options = own_trailers(scheme, dense)
    w = nm.quantize(dense, scheme, **options)
    alone = [
        nm.quantize(dense[e], scheme, **{n: o[e] for n, o in options.items()}) for e in range(3)
    ]
    assert (w.shape, w[-1].shape, w.nbytes) == ((3, 70, 136), (70, 136), 3 * alone[0].nbytes)
    nm.save(tmp_path / "w", {"w": w})
    parts = w.codes(), w.scales(), scheme, w.zeros(), w.table(), w.perm()
    for same in (
        w,
        nm.stack(alone),
        nm.Weight.from_codes(*parts, x_scale=w.x_scale()),
        nm.load(tmp_path / "w", device)["w"],
        pickle.loads(pickle.dumps(w)),
        copy.deepcopy(w),
    ):
        assert torch.equal(same.dequantize(), torch.stack([each.dequantize() for each in alone]))
    x = torch.randn(50, 136, device=device).to(dtype_on(device))
    bias, ends = torch.randn(3, 70, device=device), torch.tensor([1, 20, 47], device=device)
    y = nm.grouped_linear(x, w, ends, bias)
    for e, rows in enumerate((slice(0, 1), slice(1, 20), slice(20, 47))):
        assert relative_error(y[rows], nm.linear(x[rows], alone[e], bias[e])) < tolerance(device)
    assert not y[47:].any()


def test_only_a_file_with_a_stack_has_a_new_version(tmp_path):
    (w, _), versions = stacks("cpu"), []
    for weight in (w, w[0]):
        nm.save(tmp_path / "w", {"w": weight})
        with safe_open(tmp_path / "w", "np") as file:
            versions.append(file.metadata()["nibblemm.format_version"])
    assert versions == ["2", "1"]


def test_stacks_are_joined_expert_by_expert():
    gate, up = (nm.quantize(torch.randn(3, n, 64), "nf4-g32") for n in (10, 70))
    wanted = torch.cat([gate.dequantize(), up.dequantize()], 1)
    assert torch.equal(nm.concat([gate, up]).dequantize(), wanted)


@pytest.mark.parametrize(
    ("ends", "owners"),
    [
        ([0, 0, 6, 6, 6], [2] * 6),
        ([0, 0, 0, 0, 0], [None] * 6),
        ([4, 2, -9, 5, 3], [0, 0, 0, 0, 3, None]),
        ([-(1 << 40), 1, 1 << 40, 2, 3], [1, 2, 2, 2, 2, 2]),
    ],
)
def test_any_ends_are_safe(device, ends, owners):
    (w, _), x = stacks(device), torch.randn(6, HIDDEN, device=device).to(dtype_on(device))
    y = nm.grouped_linear(x, w, torch.tensor(ends, device=device), torch.ones(E, 2 * INNER).to(x))
    for row, owner in enumerate(owners):
        if owner is None:
            assert not y[row].any()
        else:
            assert relative_error(y[row], nm.linear(x[row], w[owner]) + 1) < tolerance(device)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_with_and_without_a_gradient(device, activation, gated):
    def gate(h):
        return ACTIVATIONS[activation](h[:INNER]) * (h[INNER:] if gated else 1)

    weights, (x, *routing) = stacks(device, gated=gated), routed(device)
    wanted = expected(x, *weights, *routing, gate)
    for rows in (x, x.clone().requires_grad_()):
        assert relative_error(nm.moe(rows, *weights, *routing, activation), wanted) < tolerance(
            device
        )


@pytest.mark.parametrize("on_input", [False, True])
def test_the_formula_of_gpt_oss_and_its_gradients(device, on_input):
    def gate(h):
        g, up = h[..., :INNER].clamp(max=1.5), h[..., INNER:].clamp(-1.5, 1.5)
        return (up + 1) * g * torch.sigmoid(1.702 * g)

    pair, (x, ids, weights) = stacks(device), routed(device)
    biases = [torch.randn(w.shape[:2], device=device) for w in pair]
    leaves = [x, weights, *biases]
    options = {"limit": 1.5, "alpha": 1.702, "beta": 1, "weights_on_input": on_input}
    fused = nm.moe(x, *pair, ids, weights, "silu", *biases, **options)
    own = nm.moe(x, *pair, ids, weights, gate, *biases, weights_on_input=on_input)
    for leaf in leaves:
        leaf.requires_grad_()
    y = nm.moe(x, *pair, ids, weights, "silu", *biases, **options)
    wanted = expected(x, *pair, ids, weights, gate, biases, on_input)
    for found in (fused, own, y):
        assert relative_error(found, wanted) < tolerance(device)
    grad = torch.randn_like(wanted)
    gradients = (torch.autograd.grad(each, leaves, grad.to(each)) for each in (y, wanted))
    for found, right in zip(*gradients, strict=True):
        assert relative_error(found, right) < 10 * tolerance(device)


@pytest.mark.parametrize(
    ("tokens", "k", "experts", "hidden", "inner"),
    [(1, 8, 128, 64, 32), (700, 2, 3, 2880, 33), (300, 4, 1024, 7, 5), (0, 2, 4, 64, 32)],
)
def test_other_sizes(device, tokens, k, experts, hidden, inner):
    pair = stacks(device, "nf4-g32", True, experts, hidden, inner)
    x, *routing = routed(device, tokens, k, experts, hidden)
    y = nm.moe(x, *pair, *routing)
    assert y.shape == x.shape
    assert torch.equal(y, nm.moe(x, *pair, *routing))
    if tokens:
        assert relative_error(y, expected(x, *pair, *routing)) < tolerance(device)


def test_an_id_that_names_no_expert_adds_nothing_whatever_its_weight(device):
    pair, (x, ids, weights) = stacks(device, "w4a8"), routed(device)
    ids[0], weights[0] = torch.tensor([-1, E, 1 << 32]), torch.nan
    for rows in (x, x.clone().requires_grad_()):
        y = nm.moe(rows, *pair, ids, weights)
        assert not y[0].any()
        assert relative_error(y, expected(x, *pair, ids, weights)) < 0.03


def test_batch_invariance(device):
    pair, (x, *routing) = stacks(device, hidden=2304), routed(device, 200, hidden=2304)
    whole = nm.moe(x, *pair, *routing, batch_invariant=True)
    for first in (199, 190, 100):
        part = nm.moe(x[first:], *pair, *(r[first:] for r in routing), batch_invariant=True)
        assert torch.equal(part, whole[first:])


def test_it_compiles_with_no_break_and_one_graph_serves_any_routing(device):
    pair, (x, ids, weights) = stacks(device), routed(device)

    def layer(x, ids):
        return nm.moe(x, *pair, ids, weights[: len(x)])

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 4):
        assert torch.equal(compiled(x[:tokens], ids[:tokens]), layer(x[:tokens], ids[:tokens]))
    leaf = x.clone().requires_grad_()
    grads = [torch.autograd.grad(f(leaf, ids).sum(), leaf)[0] for f in (compiled, layer)]
    assert relative_error(*grads) < tolerance(device)
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x, ids)
        for other in (ids.flip(0), ids * 0):
            ids.copy_(other)
            graph.replay()
            assert torch.equal(y, layer(x, ids))


def test_an_overlapped_product_sees_the_ends_that_the_kernel_before_it_writes(gpu):
    stack, rows = stacks(gpu)[0], routed(gpu, tokens=300)[0]
    # A slow product that lets the next one start at once. Its Y is its bias, bit for bit.
    zeros = torch.zeros(E, 1 << 18, dtype=rows.dtype, device=gpu)
    slow, ends = nm.quantize(zeros, "w4a16-g128"), torch.zeros(E, dtype=torch.int32, device=gpu)

    def both():
        copied = nm.linear(zeros[0], slow, ends.view(torch.float32), out_dtype=torch.float32)
        return nm.grouped_linear(rows, stack, copied.view(torch.int32), overlap=True)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = both()
    for values in ([9, 9, 200, 290, 300], [9, 9, 200, 290, 300], [0, 70, 71, 71, 280], [300] * E):
        ends.copy_(torch.tensor(values))
        graph.replay()
        assert torch.equal(y, nm.grouped_linear(rows, stack, ends, overlap=True))


def test_a_mixture_under_vmap_has_its_gradient(device):
    pair, (x, ids, weights) = stacks(device), routed(device)

    def layer(x, ids, weights):
        return x + nm.moe(x, *pair, ids, weights)

    x.requires_grad_()
    results = [f(x, ids, weights) for f in (torch.vmap(layer), layer)]
    grads = [torch.autograd.grad(y.sum(), x)[0] for y in results]
    assert relative_error(*grads) < tolerance(device)


def test_a_mixture_that_was_exported_with_no_gradient_refuses_one(device):
    pair, (x, ids, weights) = stacks(device), routed(device)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return x + nm.moe(x, *pair, ids, weights)

    exported = torch.export.export(Layer(), (x,)).module()
    with pytest.raises(NotImplementedError, match="traced with no gradient"):
        exported(x.requires_grad_()).sum().backward()


def test_numpy():
    pair, given = stacks("cpu"), routed(torch.device("cpu"))
    x, ids, weights = (each.numpy() for each in given)
    in_numpy = [nm.stack(nm.quantize(d, "w8a16") for d in w.dequantize().numpy()) for w in pair]
    y = nm.moe(x, *in_numpy, ids, weights)
    assert relative_error(torch.from_numpy(y), expected(given[0], *pair, *given[1:])) < 0.02
    rows = nm.grouped_linear(x, in_numpy[0], np.array([0, 9, 9, 9, 9]))
    assert np.allclose(rows, nm.linear(x, in_numpy[0][1]), atol=1e-5)


def test_tuning_a_stack(device):
    (w, _), x = stacks(device), torch.randn(40, HIDDEN, device=device).to(dtype_on(device))
    name, ends = nm.tune(w, 40, x.dtype), torch.arange(8, 48, 8, device=device)
    assert torch.equal(nm.grouped_linear(x, w, ends), nm.grouped_linear(x, w, ends, config=name))


def gate_up():
    return stacks("cpu")[0]


def down():
    return stacks("cpu")[1]


X, IDS, WEIGHTS = routed(torch.device("cpu"))
ENDS = torch.arange(E)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: nm.stack([down()[0], nm.quantize(down()[0].dequantize(), "w4a8")]),
            r"\[1\] is 'w4a8",
        ),
        (lambda: nm.stack([down()]), "a stack already"),
        (lambda: nm.stack([down()[0]] * 1025), "1025 experts; the most is 1024"),
        (lambda: nm.quantize(torch.ones(0, 4, 4), "w4a8"), "a stack needs an expert"),
        (lambda: nm.quantize(torch.ones(2, 4, 4), "w4a8", perm=[[0, 1, 2, 3]]), "perm is for 1"),
        (lambda: nm.concat([down(), down()[0]]), "so all must be"),
        (lambda: nm.concat([down()[0], down()]), "it is a stack"),
        (lambda: down()[E], "expert is 5"),
        (lambda: down()[0][0], "only a stack"),
        (lambda: nm.linear(X, gate_up()), "ends is missing"),
        (lambda: nm.grouped_linear(X, gate_up()[0], ENDS), "ends: they go with a stack"),
        (lambda: nm.grouped_linear(X, gate_up(), ENDS[1:]), r"ends: the shape is \[1, 4\]"),
        (lambda: nm.grouped_linear(X, gate_up(), ENDS.float()), "ends is float32"),
        (lambda: nm.grouped_linear(X, gate_up(), ENDS, torch.ones(2 * INNER)), "bias: the shape"),
        (lambda: nm.grouped_linear(X[None], gate_up(), ENDS), r"must be \[R, K\]"),
        (lambda: nm.moe(X, down(), gate_up(), IDS, WEIGHTS), r"down is \[5, 144, 136\]"),
        (lambda: nm.moe(X, gate_up()[0], down(), IDS, WEIGHTS), "gate_up is one weight"),
        (lambda: nm.moe(X[:, 1:], gate_up(), down(), IDS, WEIGHTS), "must be H = 136"),
        (lambda: nm.moe(X, gate_up(), down(), IDS[1:], WEIGHTS), r"ids .* must be \(9, k\)"),
        (lambda: nm.moe(X, gate_up(), down(), IDS, WEIGHTS.T), "weights has the shape"),
        (lambda: nm.moe(X, gate_up(), down(), IDS, WEIGHTS, "swish"), "activation is 'swish'"),
        (lambda: nm.moe(X, gate_up(), down(), IDS, WEIGHTS, "relu", alpha=2), "only silu"),
        (lambda: nm.moe(X, gate_up(), down(), IDS, WEIGHTS, limit=0), "limit is 0"),
        (lambda: nm.moe(X, gate_up(), down(), IDS, WEIGHTS, abs, limit=1), "is a function"),
        (
            lambda: nm.moe(X, gate_up(), down(), IDS, WEIGHTS, down_bias=X),
            "down_bias has the shape",
        ),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call()


def test_an_infinite_gradient_stays_with_its_own_experts_bias(device):
    w = nm.quantize(torch.randn(4, 8, 32, device=device), "w4a8")
    bias = torch.zeros(4, 8, device=device, requires_grad=True)
    ends, grad = torch.tensor([1, 1, 3, 5], device=device), torch.ones(6, 8, device=device)
    grad[4:] = torch.inf
    nm.grouped_linear(torch.randn(6, 32, device=device), w, ends, bias).backward(grad)
    assert bias.grad[:, 0].tolist() == [1, 0, 2, torch.inf]


def test_one_number_for_each_expert():
    dense, numbers = np.random.randn(3, 8, 32).astype("f4"), [1, 2, 4]
    assert nm.quantize(dense, "w8a8", x_scale=numbers).x_scale()[:, 0].tolist() == numbers
    w = nm.quantize(dense, "nvfp4")
    w = nm.Weight.from_codes(w.codes(), w.scales(), "nvfp4", row_scales=numbers)
    assert w.row_scales()[:, 5].tolist() == numbers
    dense[1, 2, 3] = np.inf
    with pytest.raises(ValueError, match=r"^expert 1: dense: element \[2, 3\]"):
        nm.quantize(dense, "w8a8")
