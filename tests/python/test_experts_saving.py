"""Mixtures of experts in states, files and folders."""

import json
import pickle

import pytest
import torch
from tiny_models import IDS, MIXTURES, from_pretrained, mixture, stacks_of

import nibblemm as nm
from nibblemm.torch import dequantize_model, load_model, quantize_model, save_model

SCHEME, EXPERTS = "w4a16-g32", "model.layers.0.mlp.experts"
LAYOUTS = ["mixtral", "gpt_oss", "llama4_text"]


def quantized(kind, scheme=SCHEME):
    model = mixture(kind)
    quantize_model(model, scheme)
    return model


def hollow(kind):
    import accelerate

    with accelerate.init_empty_weights():
        return mixture(kind)


def assert_same(got, wanted):
    assert stacks_of(got).keys() == stacks_of(wanted).keys()
    assert all(torch.equal(w, wanted.get_parameter(n)) for n, w in stacks_of(got).items())
    assert torch.equal(got(IDS).logits, wanted(IDS).logits)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_states_and_whole_files(kind, tmp_path):
    model, other, empty = quantized(kind), quantized(kind), hollow(kind)
    quantize_model(empty, SCHEME)
    for target, assign in ((other, False), (empty, True)):
        target.load_state_dict(model.state_dict(), assign=assign)
        assert_same(target, model)
    save_model(model, tmp_path / "model")
    for target in (mixture(kind), quantized(kind), hollow(kind)):
        assert_same(load_model(target, tmp_path / "model"), model)
    stacks = nm.load(tmp_path / "model")
    assert [stacks[name].shape for name in stacks_of(model)] == [(4, 64, 64), (4, 64, 32)]


def test_states_that_do_not_fit_are_refused():
    state = quantized("mixtral", {"*.experts.*": SCHEME}).state_dict()
    assert bytes(state[f"{EXPERTS}.down_proj"].tolist()) == b"2 w4a16-g32 4x64x32 float32"
    with pytest.raises(RuntimeError, match=r"size mismatch for .*experts.down_proj"):
        mixture("mixtral").load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"down_proj: it is 'w4a16-g32 4x64x32"):
        quantized("mixtral", {"*.experts.*": "nf4-g32"}).load_state_dict(state)
    del state[f"{EXPERTS}.down_proj.scales"]
    with pytest.raises(RuntimeError, match=r"experts.down_proj.scales is missing"):
        quantized("mixtral", {"*.experts.*": SCHEME}).load_state_dict(state)


def test_dense_experts_are_stored_in_version_1_and_load(tmp_path):
    model, target = quantized("gpt_oss", {"*.experts.*": None, "*": SCHEME}), quantized("gpt_oss")
    with pytest.warns(UserWarning, match="now dense"):
        target.load_state_dict(model.state_dict())
    assert_same(target, model)
    target.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == 1
    assert_same(from_pretrained(tmp_path), model)


@pytest.mark.parametrize("kind", MIXTURES)
def test_quantize_while_loading_then_save_and_reload(kind, tmp_path):
    from transformers import AutoModel

    dense = mixture(kind)
    dense.save_pretrained(tmp_path / "dense")
    model = from_pretrained(tmp_path / "dense", SCHEME, device_map="auto")
    quantize_model(dense, {"lm_head": None, "*": SCHEME})
    assert_same(model, dense)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == 2
    assert_same(again := from_pretrained(tmp_path), model)
    if kind != "llama4_text":  # whose bare model transformers loads from no file with a head
        assert torch.equal(AutoModel.from_pretrained(tmp_path)(IDS)[0], model.model(IDS)[0])
    again.dequantize().save_pretrained(tmp_path / "back")
    assert torch.equal(from_pretrained(tmp_path / "back")(IDS).logits, again(IDS).logits)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_the_device_gets_one_dense_expert_at_a_time(kind, device, tmp_path, monkeypatch):
    from transformers import core_model_loading

    asked, read = {}, core_model_loading._materialize_copy

    def spy(tensor, device, dtype):
        found = read(tensor, device, dtype)
        asked[tuple(found.shape)] = device
        return found

    monkeypatch.setattr(core_model_loading, "_materialize_copy", spy)
    dense = mixture(kind, intermediate_size=96)
    dense.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, {"*.experts.*": SCHEME}, device_map={"": device})
    # The map's CPU is a torch.device, so it differs from the "cpu" that a converter asks for.
    of_experts = {where for shape, where in asked.items() if {*shape[-2:]} in ({64, 96}, {64, 192})}
    assert of_experts == {"cpu"}
    assert asked[50, 64] == device
    assert [w.device for w in stacks_of(model).values()] == [device] * 2
    model.dequantize().save_pretrained(tmp_path / "back")
    assert torch.equal(from_pretrained(tmp_path / "back")(IDS).logits, model.cpu()(IDS).logits)


def test_a_state_of_the_first_release_brings_its_quantized_router():
    router = "model.layers.0.mlp.router.gate"
    old, model, empty = (mixture("afmoe", num_dense_layers=0) for _ in range(3))
    quantize_model(old, {"*.router.gate": SCHEME, "*.experts.*": None, "*": SCHEME})
    state = old.state_dict()
    for target, assign in ((model, False), (empty.to("meta"), True)):
        quantize_model(target, SCHEME)
        with pytest.warns(UserWarning, match="now dense"):
            target.load_state_dict(state, assign=assign)
        assert torch.equal(target.get_submodule(router).packed, old.get_submodule(router).packed)
    assert_same(model, old)
    assert b"nibblemm" not in pickle.dumps(dequantize_model(model))
    quantize_model(model, {"*.experts.*": None, "*": SCHEME})
    del state[f"{router}.scales"]
    with pytest.raises(RuntimeError, match=f"size mismatch for {router}"):
        pickle.loads(pickle.dumps(model)).load_state_dict(state)


def test_a_missing_member_is_named(tmp_path):
    from safetensors.torch import load_file, save_file

    quantized("mixtral").save_pretrained(tmp_path)
    state = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    del state[f"{EXPERTS}.down_proj.scales"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"lacks {EXPERTS}.down_proj.scales"):
        from_pretrained(tmp_path)
