"""A real model that another package quantizes, saves and runs. Skipped without that package."""

import pytest
import torch
from oracle import relative_error

from nibblemm.torch import Linear, from_pretrained

transformers = pytest.importorskip("transformers")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Paris. A matrix product with four-bit weights reads fewer bytes."


def load(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


@torch.no_grad()
def logits_of(model):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    return model(tokens).logits


def error_against_the_maker(folder):
    model = from_pretrained(folder)
    assert sum(isinstance(module, Linear) for module in model.modules()) == 210
    error = relative_error(logits_of(model), logits_of(load(folder, device_map="cpu")))
    print(f"relative error of the logits: {error:.1e}")
    return error


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_bitsandbytes(kind, nested, tmp_path, monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    # Its kernel for CPUs with AVX512-BF16 would round X to bf16.
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    model = load(NAME, quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path, max_shard_size="30MB")
    assert error_against_the_maker(tmp_path) < 1e-4


@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (8, True)])
@torch.no_grad()
def test_compressed_tensors(bits, symmetric, tmp_path):
    maker = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": bits, "symmetric": symmetric, "strategy": "group", "group_size": 64}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = maker.quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    maker.quantization.apply_quantization_config(model := load(NAME), config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            extremes = layer.weight.unflatten(1, (-1, 64)).aminmax(dim=-1)
            scale, zero = calculate_qparams(*extremes, layer.quantization_scheme.weights)
            layer.weight_scale.copy_(scale)
            if not symmetric:
                layer.weight_zero_point.copy_(zero)
    compressor = maker.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="30MB")
    compressor.update_config(tmp_path)
    assert error_against_the_maker(tmp_path) < 1e-4
