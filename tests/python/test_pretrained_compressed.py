"""A mixture of experts that compressed-tensors quantizes, runs and saves."""

import json

import pytest
import torch
from compressed import calibrate, save
from oracle import relative_error
from tiny_models import IDS, mixture, schemes_of, stacks_of, tiny
from torch import nn

from nibblemm.checkpoints import _config
from nibblemm.torch import from_pretrained

pytestmark = pytest.mark.filterwarnings("error:the model has no use")


class Separate(nn.ModuleList):
    """Experts as layers, which is how quantizers see them."""

    def forward(self, x, ids, weights):
        results = torch.stack([expert(x) for expert in self], 1)
        return (results.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)


@torch.no_grad()
def with_separate_experts():
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

    model = mixture("qwen3_moe", hidden_size=128, moe_intermediate_size=256, head_dim=64)
    experts = Separate(Qwen3MoeMLP(model.config, 256) for _ in range(4))
    model.model.layers[0].mlp.experts = experts
    return model


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("W4A16", "w4a16-g128"),
        ("W4A16_ASYM", "w4a16-g128-zp"),
        ("FP8_BLOCK", "fp8-b128"),
        ("MXFP4A16", "mxfp4"),
        ("MXFP4", "mxfp4"),
        ("NVFP4A16", "nvfp4"),
        ("NVFP4", "nvfp4"),
    ],
)
@torch.no_grad()
def test_logits_are_the_makers(preset, scheme, tmp_path):
    theirs = with_separate_experts()
    calibrate(theirs, {preset: ["Linear"]})
    rules = [m.quantization_scheme for m in theirs.modules() if hasattr(m, "quantization_scheme")]
    of_inputs = rules[0].input_activations
    for rule in rules if "fp4" in scheme else ():  # our X stays floating point
        rule.input_activations = None
    wanted = theirs(IDS).logits
    for rule in rules:
        rule.input_activations = of_inputs
    save(theirs, tmp_path, save_original_format=False)
    model = from_pretrained(tmp_path)
    gate_up, down = stacks_of(model).values()
    assert down.scheme == scheme
    assert relative_error(model(IDS).logits, wanted) < 1e-5
    if scheme == "nvfp4":
        assert gate_up.row_scales().unique().numel() == 8  # for each expert's gate and up


@torch.no_grad()
def test_w4afp8_rounds_x_as_its_maker_does_where_that_gains(tmp_path, monkeypatch):
    theirs, ids = with_separate_experts(), torch.randint(50, (4, 100))
    calibrate(theirs, {"W4AFP8": ["Linear"]})
    wanted = theirs(ids).logits
    save(theirs, tmp_path, save_original_format=False)
    floating = relative_error(from_pretrained(tmp_path)(ids).logits, wanted)
    monkeypatch.setattr(_config, "has_fp8_cores", lambda _: True)
    model = from_pretrained(tmp_path)
    assert model.model.layers[0].mlp.experts.down_proj.scheme == "w4a16-g128"
    assert relative_error(model(ids).logits, wanted) < floating / 4


@torch.no_grad()
def test_a_config_that_says_2_of_4_gives_the_sparse_schemes(tmp_path):
    theirs = tiny("llama", head_dim=128)
    theirs.model.layers[0].self_attn.o_proj.weight[:, ::2] = 0
    calibrate(theirs, {"W4A16": ["re:.*o_proj"]})
    wanted = theirs(IDS).logits
    save(theirs, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    sparsity = {"format": "dense", "sparsity_structure": "2:4"}
    config["quantization_config"]["sparsity_config"] = sparsity
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = from_pretrained(tmp_path)
    assert list(schemes_of(model).values()) == ["w4a16-g128-s24", "w4a16-g128"]
    assert relative_error(model(IDS).logits, wanted) < 1e-5
