"""An MLP's activation and gate run inside its first product, where that gives the same result."""

import pytest
import torch
import transformers
from checkpoints import llama
from engines import COMPILED, DTYPE, ON_GPU, assert_agrees, layer_of, serving, slow

from nibblemm.torch import quantize_model

pytestmark = pytest.mark.skipif(
    ON_GPU and torch.cuda.get_device_capability()[0] != 9, reason="only Hopper fuses gates"
)


def saved(folder, schemes="w4a16-g64", kind=transformers.LlamaForCausalLM, **options):
    quantize_model(model := llama(kind, **options), schemes)
    model.save_pretrained(folder)
    return model


def gate_of(llm):
    return layer_of(llm, "model.layers.1.mlp.gate_up_proj").quant_method.gate


@pytest.mark.parametrize(
    ("kind", "options", "engine", "gate"),
    [
        (transformers.LlamaForCausalLM, {"mlp_bias": True}, {}, "silu"),
        slow(transformers.LlamaForCausalLM, {"hidden_act": "gelu"}, {}, "gelu"),
        slow(transformers.LlamaForCausalLM, {"hidden_act": "gelu_pytorch_tanh"}, {}, "gelu_tanh"),
        slow(transformers.LlamaForCausalLM, {"head_dim": 64}, COMPILED, "silu"),
        slow(transformers.Qwen3ForCausalLM, {"head_dim": 64}, {}, "silu"),
        slow(transformers.Qwen3ForCausalLM, {"head_dim": 64}, COMPILED, "silu"),
    ],
)
def test_the_product_applies_the_gate(tmp_path, kind, options, engine, gate):
    """vLLM has code of its own for Qwen3, and runs transformers' for Llama."""
    model = saved(tmp_path, kind=kind, **options)
    with serving(tmp_path, **engine) as llm:
        assert gate_of(llm) == gate
        assert_agrees(llm, model)


@pytest.mark.parametrize(
    ("schemes", "width"), [({"*gate_proj": "w8a16", "*": "w4a16-g64"}, 512), slow("w8a16", 96)]
)
def test_two_products_or_a_ragged_width_keep_the_activation(tmp_path, schemes, width):
    model = saved(tmp_path, schemes, intermediate_size=width)
    with serving(tmp_path) as llm:
        assert gate_of(llm) is None
        assert_agrees(llm, model)


class Mlp(torch.nn.Module):
    __module__ = "vllm.model_executor.models.example"

    def __init__(self, layer, activation, code):
        super().__init__()
        self.layer, self.activation, self.code = layer, activation, code

    def forward(self, x):
        return self.code(self.layer, self.activation, x)


def reads_the_product_again(layer, activation, x):
    y = layer(x)
    return activation(y) + y[:, :512]


def test_other_code_keeps_its_results(tmp_path):
    """Under LoRA, the plug-in itself fuses no gate."""
    from nibblemm.vllm._gates import fuse_gates

    codes = [
        reads_the_product_again,
        lambda layer, activation, x: activation(layer(x) * 2),
        lambda layer, activation, x: activation(layer(x)[0]),
        lambda layer, activation, x: activation(layer(x)) + layer(x)[:, :512],
        lambda layer, activation, x: activation(layer(x)) + activation(x.repeat(1, 4)),
        lambda layer, activation, x: activation(layer(x)) if len(x) > 9 else layer(x),
    ]
    saved(tmp_path)
    with serving(tmp_path, enable_lora=True, lora_target_modules=["o_proj"]) as llm:
        mlp = layer_of(llm, "model.layers.0.mlp")
        x = torch.randn(3, 256, dtype=DTYPE, device=mlp.gate_up_proj.weight.device)
        for code in codes:
            module = Mlp(mlp.gate_up_proj, mlp.act_fn.act, code)
            wanted = module(x)
            fuse_gates(module)
            assert torch.equal(module(x), wanted)
            assert mlp.gate_up_proj.quant_method.gate is None
        plain = Mlp(mlp.gate_up_proj, mlp.act_fn.act, lambda layer, act, x: act(layer(x)))
        for package in ("vllm.models.example", "transformers_modules.example"):
            fuse_gates(type("Block", (torch.nn.Sequential,), {"__module__": package})(plain))
            assert mlp.gate_up_proj.quant_method.gate is None
        fuse_gates(torch.nn.Sequential(plain))
        assert mlp.gate_up_proj.quant_method.gate == "silu"
