"""mxfp4 and nvfp4 in the torch layer, whose scales are bytes."""

import copy
import json
import pickle

import pytest
import torch
from oracle import dequantized_twin, relative_error
from tiny_models import IDS, from_pretrained, mixture, tiny

import nibblemm as nm
from nibblemm.torch import Linear, load_model, quantize_model, save_model

pytestmark = pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])


def bytes_of(model):
    return {n: w._packed for n, w in model.named_parameters() if isinstance(w, nm.Weight)}


def assert_same_bytes(got, wanted):
    got, wanted = bytes_of(got), bytes_of(wanted)
    assert got.keys() == wanted.keys() != set()
    assert all(torch.equal(got[name], wanted[name]) for name in wanted)


@pytest.mark.parametrize("make", [lambda: tiny("gpt2"), lambda: mixture("gpt_oss")])
def test_every_way_to_make_and_keep_a_model(scheme, make, tmp_path):
    dense, schemes = make(), {"lm_head": None, "*": scheme}
    dense.save_pretrained(tmp_path / "dense")
    model, other = copy.deepcopy(dense), make()
    for each in (model, other):
        quantize_model(each, schemes)
    assert relative_error(model(IDS).logits, dequantized_twin(dense, model)(IDS).logits) < 1e-5
    other.load_state_dict(model.state_dict())
    save_model(model, tmp_path / "file")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == 2
    for again in (
        other,
        load_model(make(), tmp_path / "file"),
        pickle.loads(pickle.dumps(model)).half().to(torch.bfloat16),
        from_pretrained(tmp_path / "dense", scheme),
        from_pretrained(tmp_path, dtype=torch.bfloat16),
    ):
        assert_same_bytes(again, model)


@torch.no_grad()
def test_a_whole_new_weight_is_quantized(scheme):
    model, other = mixture("gpt_oss"), mixture("gpt_oss")
    quantize_model(model, scheme)
    for name in bytes_of(model):
        model.get_parameter(name).copy_(other.get_parameter(name))
    quantize_model(other, scheme)
    assert_same_bytes(model, other)


def test_gradients_and_a_merged_adapter(scheme):
    import peft

    model = torch.nn.Sequential(Linear.from_dense(torch.nn.Linear(64, 24), scheme))
    x = torch.randn(3, 64, requires_grad=True)
    model(x).sum().backward()
    assert relative_error(x.grad[0], model[0].weight.sum(0)) < 1e-5
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False, lora_alpha=0.1)
    tuned = peft.get_peft_model(model, config)
    wanted = tuned(x)
    with pytest.warns(UserWarning, match="now dense"):
        assert relative_error(tuned.merge_and_unload()(x), wanted) < 1e-5
