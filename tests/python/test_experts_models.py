"""transformers' mixtures of experts, quantized in place."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from oracle import dequantized_twin, relative_error, tolerance
from tiny_models import IDS, MIXTURES, mixture, stacks_of

import nibblemm as nm
from nibblemm.torch import Linear, dequantize_model, quantize_model

SCHEME, EXPERTS = "w4a16-g32", "model.layers.0.mlp.experts"


def pair(kind, scheme=SCHEME, **options):
    """A quantized model, and a dense one with its values."""
    dense = mixture(kind, **options)
    model = copy.deepcopy(dense)
    quantize_model(model, scheme)
    return model, dequantized_twin(dense, model)


def assert_same_logits(model, twin):
    assert relative_error(model(IDS).logits, twin(IDS).logits) < 1e-5


@pytest.fixture
def no_dequantizing(monkeypatch):
    from nibblemm.torch._storage import Storage

    monkeypatch.setattr(Storage, "read", lambda _: pytest.fail("a weight was dequantized"))


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_are_quantized_and_routers_are_not(kind, no_dequantizing):
    dense = mixture(kind)
    model = copy.deepcopy(dense)
    before = {name: weakref.ref(w) for name, w in model.named_parameters()}
    report = quantize_model(model, "w8a16-g32")
    assert len(stacks_of(model)) == 2
    for name, stack in stacks_of(model).items():
        assert report.quantized[name] == "w8a16-g32" and before[name]() is None
        assert relative_error(stack.dequantize(), dense.get_parameter(name)) < 0.01
    assert not [name for name in report.quantized if "router" in name or name.endswith(".gate")]
    assert not [name for name in report.left if ".experts." in name]
    assert_same_logits(model, dequantized_twin(dense, model))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_on_a_device(kind, device):
    dense = mixture(kind).get_submodule(EXPERTS)
    experts = copy.deepcopy(dense).to(device)
    quantize_model(experts, SCHEME)
    inputs = torch.randn(9, 64), torch.randint(4, (9, 2)), torch.rand(9, 2)
    y = experts(*(tensor.to(device) for tensor in inputs))
    wanted = dequantized_twin(dense, experts.cpu())(*inputs)
    assert relative_error(y, wanted) < 2 * tolerance(y)  # two products in a row


@pytest.mark.parametrize("kind", MIXTURES)
def test_gradients_are_the_dense_models(kind):
    model, twin = pair(kind)
    for each in (model, twin):
        each(IDS, labels=IDS).loss.backward()
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, nm.Weight):
            assert relative_error(parameter.grad, twin.get_parameter(name).grad) < 1e-4, name


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
def test_copies_casts_and_the_way_back(kind):
    model, twin = pair(kind, "lut4-g32")
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)).half().float()):
        assert stacks_of(again).keys() == stacks_of(model).keys()
        assert all(torch.equal(w, twin.get_parameter(n)) for n, w in stacks_of(again).items())
    assert_same_logits(pickle.loads(pickle.dumps(model)), twin)
    dequantize_model(model)
    assert list(map(type, model.modules())) == list(map(type, twin.modules()))
    assert all(type(w) is torch.nn.Parameter and w.requires_grad for w in model.parameters())
    assert torch.equal(model(IDS).logits, twin(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("mixtral", {"hidden_act": "mish"}),
        ("llama4_text", {"hidden_act": "mish"}),
    ],
)
def test_other_activations(kind, options, no_dequantizing):
    assert_same_logits(*pair(kind, **options))


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize("has_norm", [True, False])
def test_experts_of_the_registry_with_their_own_functions(has_gate, has_norm, no_dequantizing):
    from transformers import PreTrainedConfig
    from transformers.integrations.moe import use_experts_implementation

    flags = {"is_concatenated": False, "is_transposed": True, "has_bias": True}
    if has_norm:
        flags["has_post_expert_norm"] = True
    if not flags.keys() <= inspect.signature(use_experts_implementation).parameters.keys():
        pytest.skip("this transformers has no norm after the experts")

    @use_experts_implementation(has_gate=has_gate, **flags)
    class Own(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, torch.nn.Tanh()
            first = ("gate_up_proj", 64) if has_gate else ("up_proj", 32)
            for name, n in (first, ("down_proj", 32)):
                setattr(self, name, torch.nn.Parameter(torch.randn(3, 32, n) / 8))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(3, n)))

        def _apply_gate(self, rows):
            return rows[..., ::2].sin() * rows[..., 1::2]

        def _apply_post_expert_norm(self, rows, ids):
            return rows.tanh() + ids[:, None]

    dense = Own(PreTrainedConfig(experts_implementation="batched_mm"))
    dense._is_expert_parallel = True  # so that it skips the id 3
    model = copy.deepcopy(dense)
    assert len(quantize_model(model, SCHEME).quantized) == 2
    x, ids, weights = torch.randn(3, 32), torch.tensor([[0, 2], [1, 1], [3, 2]]), torch.rand(3, 2)
    # transformers 5.17 skips it only by its weight.
    wanted = dequantized_twin(dense, model)(x, ids, weights * (ids < 3))
    assert relative_error(model(x, ids, weights), wanted) < 1e-5


def test_llama_4s_experts_still_take_a_run_of_rows_each(no_dequantizing):
    ours, theirs = (model.model.layers[0].feed_forward.experts for model in pair("llama4_text"))
    rows = torch.randn(4 * 3, 64)
    assert relative_error(ours(rows), theirs(rows)) < 1e-5


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_reads_and_writes(kind):
    model, twin = pair(kind, "nf4-g32")
    ours, theirs = (each.get_submodule(EXPERTS).gate_up_proj for each in (model, twin))
    assert torch.equal(ours[2, :, 3::2], theirs[2, :, 3::2])
    ours[1], theirs[1] = 0, 0
    assert isinstance(ours, nm.Weight) and torch.allclose(ours, theirs)
    assert_same_logits(model, twin)
    with pytest.raises(RuntimeError, match="shape or memory of a quantized weight"):
        ours.transpose_(1, 2)
    change = 1e-3 * torch.randn_like(theirs)
    with pytest.warns(UserWarning, match="now dense"):
        ours += change
    theirs += change
    assert_same_logits(model, twin)
    assert quantize_model(model, SCHEME).quantized == {f"{EXPERTS}.gate_up_proj": SCHEME}
    assert_same_logits(model, dequantized_twin(twin, model))


def test_a_stack_that_needs_a_gradient_gets_it():
    model, twin = pair("gpt_oss")
    ours, theirs = (each.get_submodule(EXPERTS).gate_up_proj for each in (model, twin))
    ours.requires_grad_()
    for each in (model, twin):
        each(IDS, labels=IDS).loss.backward()
    assert relative_error(ours.grad, theirs.grad) < 1e-5


def test_choosing_stacks():
    gate_up, down = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
    model, twin = pair("gpt_oss", {"*.down_proj": "w8a16-h64", "*.experts.*": "nf4-g32"})
    schemes = {name: w.scheme for name, w in stacks_of(model).items()}
    assert schemes == {gate_up: "nf4-g32", down: "w8a16-h32"}
    assert_same_logits(model, twin)
    left = quantize_model(mixture("gpt_oss"), SCHEME, filter=lambda _, m: m.in_features > 32).left
    assert (left[gate_up], left[down]) == ("the experts' down_proj stays dense", "not selected")
    with pytest.raises(ValueError, match="weight is a stack of 4"):
        Linear(model.get_parameter(down))


def test_a_router_that_is_a_linear_layer_must_be_spelled_out():
    router, model = "model.layers.0.mlp.router.gate", mixture("afmoe", num_dense_layers=0)
    assert quantize_model(model, SCHEME).left[router] == "a router"
    assert quantize_model(model, {"*.router.gate": SCHEME}).quantized == {router: SCHEME}


def test_a_bad_expert_changes_nothing():
    model = mixture("mixtral")
    model.get_submodule(EXPERTS).down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"experts.down_proj: .* not finite"):
        quantize_model(model, SCHEME)
    assert not any(isinstance(w, nm.Weight) for w in model.parameters())


def test_one_expert_whose_scales_need_fp32():
    model = mixture("mixtral").half()
    stack = model.get_submodule(EXPERTS).down_proj.data
    stack[1] = 6e4  # which the rotation gathers in one column
    quantize_model(model, {"*.experts.*": "w2a16-g32-zp-h32"})
    assert model.get_submodule(EXPERTS).down_proj.scales().dtype == torch.float32
    wanted = nm.quantize(stack, "w2a16-g32-zp-h32", scale_dtype="float32").dequantize()
    assert torch.equal(model.get_submodule(EXPERTS).down_proj.dequantize(), wanted)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_a_block_compiles_with_no_break(kind):
    layer = pair(kind)[0].model.layers[0]
    block = layer.feed_forward if kind == "llama4_text" else layer.mlp
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(2, 5, 64)
    assert torch.equal(compiled(x)[0], block(x)[0])


def test_lora_on_the_stacks_themselves():
    import peft

    config = peft.LoraConfig(
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    adapted = []
    for model in pair("gpt_oss"):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, copy.deepcopy(config)))
    assert_same_logits(*adapted)
    with pytest.warns(UserWarning, match="now dense"):
        assert_same_logits(adapted[0].merge_and_unload(), adapted[1])


def test_offloading_and_autocast():
    import accelerate

    model, twin = pair("gpt_oss")
    with torch.autocast("cpu"):
        assert relative_error(model(IDS).logits, twin(IDS).logits) < 2**-5
    assert_same_logits(accelerate.cpu_offload(model, "cpu"), twin)


def test_mixtral_8x7b_takes_under_26_gb():
    from transformers import MixtralConfig, MixtralForCausalLM

    with torch.device("meta"):
        model = MixtralForCausalLM(MixtralConfig()).bfloat16()
    assert quantize_model(model, "w4a16-g128").bytes_after < 26e9
