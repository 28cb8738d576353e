"""A mixture of experts that compressed-tensors quantizes, runs and saves."""

import pytest
import torch
from compressed import calibrate, save
from oracle import relative_error
from tiny_models import IDS, mixture, stacks_of
from torch import nn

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
