"""What `fuse` finds in a model's code, and what then runs."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from architectures import run
from fusing import LLAMA, assert_agree, flux, llama, products, products_of, twins
from oracle import SCHEMES, assert_right, make_weight
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nibblemm as nm
from nibblemm.torch import fuse, overlap_launches, quantize_inputs, unfuse
from nibblemm.torch._fusion.codes import quantize_in_torch, treatment_of


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {"head_dim": 32}), ("phi3", {})],
)
def test_a_block_like_llamas_runs_four_products(device, kind, options):
    plain, fused, inputs = llama("w4a8", device, kind, **options)
    assert products_of(fused, inputs) == LLAMA
    assert_agree(plain, fused, inputs)
    assert fused.report.left == {}
    unfuse(fused)
    assert products_of(fused, inputs) == products_of(plain, inputs)
    assert torch.equal(run(fused, inputs), run(plain, inputs))


def test_flux_joins_projections_and_shares_codes(device):
    plain, fused, inputs = flux("w8a8-h16", device)
    double = ["192", "192", "96", "96", "32", "32", "128 gelu_tanh", "32", "128 gelu_tanh", "32"]
    single = ["96", "128 gelu_tanh x_scales", "96 x_scales", "32"]
    assert products_of(fused, inputs) == double + single
    assert_agree(plain, fused, inputs)
    assert fused.report.fused["single_transformer_blocks.0.attn.to_k"] == ("joined", "shared codes")
    assert "fused 6 (joined): transformer_blocks.0.attn.to_q" in repr(fused.report)


def test_generating_and_the_settings_of_layers(device):
    plain, fused, inputs = llama(device=device)
    ids = [model.generate(inputs["input_ids"], max_new_tokens=3) for model in (plain, fused)]
    assert torch.equal(*ids)
    overlap_launches(fused)
    assert all("overlap" in words for words in products_of(fused, inputs))


class Block(nn.Module):
    def __init__(self, sizes=(32, 32, 32)):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, n, bias=i != 1) for i, n in enumerate(sizes))
        self.dropout = nn.Dropout()

    def forward(self, x):
        return torch.cat([self.a(x).view(-1), self.b(x).view(-1), self.c(x).view(-1)])


def reads(function):
    return type("Block", (Block,), {"forward": function})


def up_first(self, x):
    return self.b(x) * functional.gelu(self.a(x))


def parallel_branches(self, x):
    y = self.a(x)
    y += x
    return self.b(y) + self.dropout(self.c(x.cos()))


def sums_used_again(self, x):
    y = self.a(x)
    return functional.relu(y) * self.b(x) + y


def write_between(self, x):
    x = x.clone()
    alias, y = x[:], self.a(x)
    functional.relu(alias, inplace=True)
    return y - self.b(x)


def write_before_the_sum(self, x):
    x = x.clone()
    y = self.a(x)
    x.mul_(2)
    return x + y


def write_through_an_attribute(self, x):
    self.kept = x = x.clone()
    y = self.a(x)
    self.kept.mul_(2)
    return y - self.b(x)


def write_through_a_list(self, x):
    x, kept = x.clone(), []
    kept.append(x)
    y = self.a(x)
    kept[0].mul_(2)
    return y - self.b(x)


def write_to_the_residual(self, x):
    kept = x = x.clone()
    x += self.a(x.cos())
    return kept


def broadcast_residual(self, x):
    return self.a(x) + x[:1]


def wider_residual(self, x):
    y = self.a(x)
    y += x.double()
    return y


def two_inputs(self, x):
    y = x if x.ndim == 5 else x.cos()
    return self.a(x) - self.b(y) / self.c(y).exp()


def call_that_is_not_read(self, x):
    return torch.stack([self.a(y) - 1 for y in (x, x)]).sum(0) * (self.a(x) + x)


def inside_autocast(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = self.a(x)
    return x + y


def inside_a_loop(self, x):
    for _ in range(2):
        x = x + self.a(x)
    return x


def leaving_a_loop(self, x):
    for step in range(2):
        y = self.a(x)
        if step:
            break
        y = y + x
    return y


def growing_a_tuple(self, x):
    outputs = (self.a(x),)
    outputs += (x,)
    return outputs[0]


def settled_conditions(self, x):
    def halved(y):
        return y / 2

    y = halved(self.a(x))
    if not self.training:
        y = y - (self.b(x) if self.b is not None else 0)
    return y if x.ndim == 2 else y - self.c(x)


def closure(self, x):
    def peek():
        return y - 1

    y = self.a(x)
    z = peek()
    return (y + x) * z


FLOWS = {
    settled_conditions: ["64"],
    closure: ["32"],
    up_first: ["64 gated gelu"],
    parallel_branches: ["32 residual", "32", "32 residual"],
    sums_used_again: ["64"],
    write_between: ["32", "32"],
    write_before_the_sum: ["32"],
    write_through_an_attribute: ["32", "32"],
    write_through_a_list: ["32", "32"],
    write_to_the_residual: ["32"],
    broadcast_residual: ["32"],
    wider_residual: ["32"],
    two_inputs: ["32", "64"],
    call_that_is_not_read: ["32", "32", "32"],
    inside_autocast: ["32"],
    inside_a_loop: ["32 residual", "32 residual"],
    leaving_a_loop: ["32", "32"],
    growing_a_tuple: ["32"],
}


@pytest.mark.parametrize("forward", FLOWS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fusion_follows_the_data(device, forward, mode):
    plain, fused = twins(reads(forward)().eval(), "w4a16-g32", device)
    with mode():
        x = torch.randn(3, 32, device=device)
        with products() as seen:
            y = fused(x)
        assert seen == FLOWS[forward]
        assert type(y) is torch.Tensor and y.dtype == plain(x).dtype
        assert_right(y, plain(x))


def write_to_another_argument(self, x, other):
    y = self.a(x)
    other.mul_(2)
    return other + y - self.b(x)


@torch.inference_mode()
def test_two_arguments_may_be_one_tensor():
    plain, fused = twins(reads(write_to_another_argument)(), "w4a16-g32")
    first, second = torch.randn(3, 32).repeat(2, 1, 1)
    assert_right(fused(first, first), plain(second, second))


class Halved(Block):
    def __call__(self, x):
        return super().__call__(x) / 2

    def forward(self, x):
        return self.a(x)


def adds_a_submodule(self, x):
    return x + self.a(x)


@torch.no_grad()
def test_a_module_with_its_own_call_gets_tensors():
    dense, x = reads(adds_a_submodule)(), torch.randn(3, 32)
    dense.a = Halved()
    plain, fused = twins(dense, "w4a16-g32")
    assert_right(fused(x), plain(x))


def test_dropout_acts_in_training(device):
    plain, fused = twins(reads(parallel_branches)().train(), "w4a16-g32", device)
    assert_agree(plain, fused, {"x": torch.randn(3, 32, device=device)})


@pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp4", "nvfp4"])
def test_each_scheme_is_joined_or_says_why_not(device, scheme):
    plain, fused = twins(Block((128, 128, 40) if "b128" in scheme else (8, 70, 3)), scheme, device)
    inputs = {"x": torch.randn(2, 5, 32, device=device)}
    assert len(products_of(fused, inputs)) == (3 if "lut" in scheme else 1)
    assert ("cannot be joined" in repr(fused.report)) == ("lut" in scheme)
    assert_agree(plain, fused, inputs)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_weights_of_two_schemes_share_codes_only_where_those_are_equal(device):
    schemes = {"a": "w4a8", "b": "w8a8-h16", "c": "w8a8"}
    plain, fused = twins(Block(), schemes, device)
    inputs = {"x": torch.randn(3, 32, device=device)}
    assert products_of(fused, inputs) == ["32 x_scales"] * 3
    assert torch.equal(run(fused, inputs), run(plain, inputs))


@pytest.mark.parametrize("scheme", ["w4a8", "fp8", "fp8-b128"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_gives_the_librarys_codes(device, scheme, dtype):
    x = torch.randn(64, 256) * torch.logspace(-30, 30, 64)[:, None]
    x[0], x[1, 3], x[2, 200] = 0, torch.inf, torch.nan
    x[3] = torch.arange(256) - 127.5  # ties
    x, w = x.to(device, dtype), make_weight(scheme, 8, 256, device)
    got, wanted = quantize_in_torch(x, treatment_of(w._format, 0)), nm.quantize_activations(x, w)
    assert torch.equal(got[0].view(torch.uint8), wanted[0].view(torch.uint8))
    torch.testing.assert_close(got[1], wanted[1], rtol=0, atol=0, equal_nan=True)


def test_blocks_compile_once_and_quantize_with_their_norms(device):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    plain, fused, inputs = llama("w4a8", device)
    _, other, _ = llama("w4a8", device)
    torch.compiler.reset()
    for model in (other, fused):
        model.model.layers[0].compile(fullgraph=True, backend=backend)
        seen = products_of(model, inputs)
    assert seen == ["128 x_scales", "64 residual", "192 gated silu x_scales", "64 residual"]
    assert len(graphs) == 1 and "quantize_activations" not in graphs[0].code
    assert_agree(plain, fused, inputs)


@pytest.mark.parametrize("fuses_first", [False, True])
def test_quantize_inputs_acts_in_either_order(device, fuses_first):
    plain, fused, inputs = llama(device=device)
    if not fuses_first:
        unfuse(fused)
    for model in (plain, fused):
        quantize_inputs(model, "int8", min_rows=6)
    if not fuses_first:
        assert "codes with the norm" in repr(fuse(fused))
    assert products_of(fused, inputs) == [
        "128 int8_x",
        "64 int8_x residual",
        "192 gated int8_x silu",
        "64 int8_x residual",
    ]
    assert_agree(plain, fused, inputs)
    assert products_of(fused, {"input_ids": inputs["input_ids"][:, :5]}) == LLAMA


def test_compiled_codes_follow_quantize_inputs(device):
    def forward(self, x):
        x = functional.layer_norm(x, (32,))
        return self.a(x) - self.b(x) * self.c(x)

    plain, fused = twins(reads(forward)(), {"a": "w4a8-g32", "*": "nf4-g32"}, device)
    for model in (plain, fused):
        quantize_inputs(model, "fp8", min_rows=4)
    coded = " x_scales" * (device.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9))
    for dynamic, rows, wanted in [
        (False, 4, [f"32 fp8_x{coded}", f"64 fp8_x{coded}"]),
        (False, 3, ["32 x_scales", "64"]),
        (True, 5, ["32 fp8_x", "64 fp8_x"]),
        (True, 2, ["32", "64"]),
    ]:
        compiled = torch.compile(fused, fullgraph=True, dynamic=dynamic, backend="eager")
        inputs = {"x": torch.randn(rows, 32, device=device)}
        assert products_of(compiled, inputs) == wanted
        assert_agree(plain, compiled, inputs)


@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
def test_gradients_flow(device, how):
    def forward(self, x):
        return x + self.c(functional.silu(self.a(x)) * self.b(x))

    plain, fused = twins(reads(forward)(), "w4a8", device)
    x = torch.randn(1, 32, device=device, requires_grad=True)
    call = fused
    if how != "eager":
        call = functools.partial(checkpoint, fused.requires_grad_(False), use_reentrant=False)
    if how == "compiled":
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    got, wanted = (torch.autograd.grad(model(x).square().sum(), x)[0] for model in (call, plain))
    assert_right(got, wanted)
    if how == "eager":
        got, wanted = (
            torch.autograd.grad(m(x.detach()).sum(), m.a.bias)[0] for m in (fused, plain)
        )
        assert_right(got, wanted)


BARRIER = threading.Barrier(2, timeout=60)


def meet():
    BARRIER.wait()


class Meeting(nn.Module):
    def forward(self, y):
        meet()
        return y


def test_threads_share_a_model(device):
    def forward(self, x):
        return self.dropout(self.a(x)) - self.b(x)

    block = reads(forward)()
    block.dropout = Meeting()
    plain, fused = twins(block, "w4a8", device)
    x = torch.randn(2, 3, 32, device=device)
    with ThreadPoolExecutor(2) as pool, products() as seen:
        got = list(pool.map(fused, x))
    assert seen == ["64", "64"]
    assert_right(torch.stack(got), plain.a(x) - plain.b(x))


def test_what_is_left_alone_is_reported():
    unread = reads(lambda self, x: self.a(x) + x)()
    tied, hooked, fixed = Block(), Block(), Block()
    model = nn.ModuleDict({"unread": unread, "tied": tied, "hooked": hooked, "fixed": fixed})
    tied.b.weight = tied.a.weight
    hooked.a.register_forward_hook(lambda *_: None)
    _, model = twins(model, "w4a16-g32")
    model.fixed.c.kernel_config = nm.configs(model.fixed.c.weight, 1)[0]
    report = fuse(model)
    assert report.fused.keys() == {"hooked.b", "hooked.c", "fixed.a", "fixed.b"}
    assert report.left["unread.a"] == "the code of Block cannot be read"
    assert "tied" in report.left["tied.a"]
    assert report.left["hooked.a"] == "it has a hook"
    assert report.left["fixed.c"] == "it has a kernel_config"
    assert repr(fuse(nn.Linear(2, 2))) == "the model has no quantized layer"
    with pytest.raises(TypeError, match="model is a dict"):
        fuse({})
