"""A real model that other packages quantize, save and run. It is slow, and needs both of them."""

import pytest
import torch
from compressed import calibrate, save
from oracle import relative_error

from nibblemm.torch import Linear, from_pretrained

transformers = pytest.importorskip("transformers")
bitsandbytes = pytest.importorskip("bitsandbytes")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Paris. A matrix product with four-bit weights reads fewer bytes."


def load(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


@torch.no_grad()
def logits_of(model):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    return model(tokens).logits


def error_against_the_maker(folder, theirs=None):
    model = from_pretrained(folder)
    assert sum(isinstance(module, Linear) for module in model.modules()) == 210
    error = relative_error(logits_of(model), logits_of(theirs or load(folder, device_map="cpu")))
    print(f"relative error of the logits: {error:.1e}")
    return error


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_bitsandbytes(kind, nested, tmp_path, monkeypatch):
    # Its kernel for CPUs with AVX512-BF16 would round X to bf16.
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    model = load(NAME, quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path, max_shard_size="30MB")
    assert error_against_the_maker(tmp_path) < 1e-4


def test_llm_int8(tmp_path):
    """Against its decoded weights, since its kernel also rounds X."""
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    theirs, twin = load(NAME, quantization_config=config, device_map="cpu"), load(NAME)
    theirs.save_pretrained(tmp_path)
    decode = bitsandbytes.functional.int8_vectorwise_dequant
    for name, weight in theirs.named_parameters():
        if weight.dtype == torch.int8:
            twin.get_parameter(name).data = decode(weight.data, weight.SCB)
    assert error_against_the_maker(tmp_path, twin) < 1e-4


@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (8, True)])
@torch.no_grad()
def test_compressed_tensors(bits, symmetric, tmp_path):
    weights = {"num_bits": bits, "symmetric": symmetric, "strategy": "group", "group_size": 64}
    calibrate(model := load(NAME), {"group_0": {"targets": ["Linear"], "weights": weights}})
    save(model, tmp_path, max_shard_size="30MB")
    assert error_against_the_maker(tmp_path) < 1e-4
