"""A fused model is saved, copied, moved and changed as an unfused one is."""

import copy
import pickle

import pytest
import torch
from architectures import run
from fusing import LLAMA, assert_agree, flux, llama, products_of
from oracle import assert_right, assert_same_weight
from torch import nn

import nibblemm as nm
from nibblemm.torch import dequantize_model, fuse, save_model, unfuse


def bytes_held(model):
    weights = [w for w in model.parameters() if isinstance(w, nm.Weight)]
    return sum({w._memory.data_ptr(): w._memory.nbytes for w in weights}.values())


def assert_same_state(plain, fused):
    assert list(fused.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_files_have_the_same_bytes(device, tmp_path):
    plain, fused, _ = llama("w4a16-g32-zp", device)
    assert bytes_held(fused) <= bytes_held(plain)
    for name, model in {"plain": plain, "fused": fused}.items():
        model.save_pretrained(tmp_path / name)
        save_model(model, tmp_path / name / "whole")
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "fused" / file.name).read_bytes() == file.read_bytes()


def test_a_state_is_loaded_into_the_joined_bytes(device):
    (_, fused, inputs), (other, _, _) = llama(device=device), llama(device=device)
    weight = fused.model.layers[0].self_attn.k_proj.weight
    address = weight._memory.data_ptr()
    fused.load_state_dict(other.state_dict())
    assert weight._memory.data_ptr() == address
    assert products_of(fused, inputs) == LLAMA
    assert_same_state(other, fused)
    assert_agree(other, fused, inputs)


def test_copies_and_moves_stay_fused(device):
    plain, fused, inputs = llama()
    inputs["input_ids"] = inputs["input_ids"].to(device)
    twin = copy.deepcopy(fused)
    fused.model.layers[0].mlp.up_proj.weight.data.zero_()
    for model in (plain, twin):
        model.half().to(device).float().share_memory()
    assert products_of(twin, inputs) == LLAMA
    assert bytes_held(twin) <= bytes_held(plain)
    assert_same_state(plain, twin)
    assert_agree(plain, twin, inputs)
    state = plain.state_dict()
    twin.model.layers.to("meta").to_empty(device=device)
    twin.load_state_dict(state)
    assert_agree(plain, twin, inputs)


@torch.no_grad()
@pytest.mark.parametrize("shallow", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_its_own_submodules(shallow):
    x, results = torch.randn(3, 64), []
    for model in llama()[:2]:
        mlp = shallow(model.model.layers[0].mlp)
        mlp._modules = mlp._modules | {"act_fn": torch.nn.Tanh()}
        results.append(mlp(x))
    torch.testing.assert_close(*results)


def test_a_pickle_comes_back_unjoined(device):
    plain, fused, inputs = llama(device=device)
    loaded = pickle.loads(pickle.dumps(fused))
    assert_same_state(plain, loaded)
    assert torch.equal(run(loaded, inputs), run(plain, inputs))
    fuse(loaded)
    assert products_of(loaded, inputs) == LLAMA


def test_a_joined_layer_works_alone(device):
    plain, fused, _ = llama("w4a8", device, "qwen2")
    wanted, layer = (model.model.layers[0].self_attn.k_proj for model in (plain, fused))
    x = torch.randn(3, 64, device=device)
    assert torch.equal(layer(x), wanted(x)) and layer(x).is_contiguous()
    assert torch.equal(layer.weight.T, wanted.weight.T)
    assert_same_weight(layer.weight, wanted.weight)
    compiled = torch.compile(lambda x: nm.linear(x, layer.weight), fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), nm.linear(x, wanted.weight))
    assert bytes_held(copy.deepcopy(layer)) == bytes_held(wanted)


def test_exporting_asks_for_unfuse(device):
    plain, fused, _ = llama(device=device)
    mlp, x = fused.model.layers[0].mlp, torch.randn(3, 64, device=device)
    with pytest.raises(RuntimeError, match="call unfuse first"):
        torch.export.export(mlp, (x,))
    unfuse(fused)
    assert_right(torch.export.export(mlp, (x,)).module()(x), plain.model.layers[0].mlp(x))


def double_in_place(_, inputs):
    inputs[0].mul_(2)


def patch(layer):
    original = layer.forward
    layer.forward = lambda x: original(x).clamp(min=0)


CHANGES = {
    "hook": lambda b: b.mlp.gate_proj.register_forward_hook(lambda _, x, y: y - 1),
    "hook that writes to X": lambda b: b.self_attn.k_proj.register_forward_pre_hook(
        double_in_place
    ),
    "hook on the activation": lambda b: b.mlp.act_fn.register_forward_hook(
        lambda _, x, y: y - x[0]
    ),
    "hook before the residual": lambda b: b.mlp.register_forward_hook(lambda _, x, y: -y),
    "patched layer": lambda b: patch(b.mlp.down_proj),
    "patched module": lambda b: patch(b.mlp),
    "other activation": lambda b: setattr(b.mlp, "act_fn", nn.Softmax(-1)),
    "other layer": lambda b: setattr(b.self_attn, "v_proj", b.self_attn.k_proj),
    "new bias": lambda b: setattr(
        b.mlp.up_proj, "bias", nn.Parameter(b.mlp.up_proj.weight[:, 0] + 1)
    ),
    "tie": lambda b: setattr(b.mlp.up_proj, "weight", b.mlp.gate_proj.weight),
    "write": lambda b: b.self_attn.k_proj.weight.data.normal_(),
    "write to a view": lambda b: b.mlp.gate_proj.weight[3:40].zero_(),
    "small write": lambda b: b.self_attn.v_proj.weight.data.add_(1e-3),
    "new data": lambda b: setattr(b.mlp.up_proj.weight, "data", b.mlp.gate_proj.weight * 2),
    "cast of one layer": lambda b: b.self_attn.v_proj.half().float(),
    "parametrization": lambda b: nn.utils.parametrize.register_parametrization(
        b.mlp.up_proj, "weight", nn.Softmax(-1)
    ),
    "dequantizing": dequantize_model,
}


@pytest.mark.filterwarnings("ignore:a quantized weight was given values")
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_later_change_takes_effect(device, change):
    plain, fused, inputs = llama(device=device)
    for model in (plain, fused):
        torch.manual_seed(1)
        CHANGES[change](model.model.layers[0])
    with torch.inference_mode():
        assert_agree(plain, fused, inputs)
    fuse(fused)
    assert_agree(plain, fused, inputs)
    assert_same_state(plain, fused)
    assert bytes_held(fused) <= bytes_held(plain)


def test_a_hook_on_all_modules_sees_tensors(device):
    _, fused, inputs = llama(device=device)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: seen.append((m, y))):
        run(fused, inputs)
    assert [type(y) for m, y in seen if isinstance(m, nn.Linear)] == [torch.Tensor] * 8
    assert products_of(fused, inputs) == LLAMA


def test_a_write_reaches_compiled_code(device):
    plain, fused, _ = llama(device=device)
    wanted, mlp = (model.model.layers[0].mlp for model in (plain, fused))
    mlp.compile(fullgraph=True, backend="eager")
    x = torch.randn(3, 64, device=device)
    with torch.no_grad(), pytest.warns(UserWarning, match="now dense"):
        for change in (torch.zeros(96, 64), torch.randn(96, 64), torch.full((96, 64), 1e-3)):
            for each in (wanted, mlp):
                each.up_proj.weight.add_(change.to(device))
            assert_right(mlp(x), wanted(x))


def test_an_adapter_takes_effect_and_keeps_the_join(device):
    peft = pytest.importorskip("peft")
    plain, fused, inputs = llama(device=device)
    config = peft.LoraConfig(
        target_modules=["k_proj", "gate_proj", "down_proj"], init_lora_weights=False
    )
    for model in (plain, fused):
        torch.manual_seed(1)
        peft.inject_adapter_in_model(config, model)
    assert products_of(fused, inputs) == ["128", "64", "192", "64"]
    assert_agree(plain, fused, inputs)
    assert fuse(fused).left["model.layers.0.self_attn.k_proj.base_layer"] == "it has an adapter"
    assert_agree(plain, fused, inputs)


@pytest.mark.parametrize("change", ["offloading", "group offloading", "fused projections"])
def test_the_tools_of_diffusers_work_afterwards(device, change):
    plain, fused, inputs = flux("w4a16-g32", device)
    if change == "offloading":
        pytest.importorskip("accelerate").cpu_offload(fused, device)
    elif change == "group offloading":
        fused.enable_group_offload(device, num_blocks_per_group=1)
    else:
        fused.fuse_qkv_projections()
    assert_agree(plain, fused, inputs)
