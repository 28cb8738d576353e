"""Folders that nibblemm saved, and dense checkpoints."""

import pytest
import torch
import transformers
from checkpoints import SPREAD, llama
from engines import DTYPE, ON_GPU, TOKENS, assert_agrees, layer_of, scheme, served, serving

from nibblemm.torch import from_pretrained, quantize_model
from nibblemm.torch.transformers import NibblemmConfig

MIXED = {
    "*0*q_proj": "lut3-g32",
    "*0*k_proj": "lut3-g32",
    "*0*v_proj": "w8a16",
    "*0*o_proj": "w4a16-g64-h64",
    "*gate_proj": "nf4-g64",
    "*up_proj": "nf4-g64",
    "*1*down_proj": "lut2x2-g32",
    "lm_head": "fp8a16",
    "*": "w3a16-g64-zp",
}


@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_folder_needs_no_flag(tmp_path, log, tied):
    model = llama(attention_bias=True, tie_word_embeddings=tied)
    quantize_model(model, MIXED)
    model.save_pretrained(tmp_path)
    with serving(tmp_path, quantization=None) as llm:
        assert_agrees(llm, model)
    assert "3 in w3a16-g64-zp; 2 in nf4-g64; 1 " + ("dense" if tied else "in fp8a16") in log[-1]
    assert "1 in lut3-g32 and w8a16" in log[-1]


def gpt2():
    sizes = {"n_embd": 128, "n_layer": 1, "n_head": 2, "vocab_size": 200, "n_positions": 128}
    config = transformers.GPT2Config(**sizes, initializer_range=SPREAD, eos_token_id=2)
    config.activation_function = "silu"  # vLLM needs its CPU kernels for the others
    return transformers.GPT2LMHeadModel(config).eval()


def falcon():
    return llama(transformers.FalconForCausalLM, new_decoder_architecture=True, num_kv_heads=2)


@pytest.mark.parametrize(("make", "layers"), [(gpt2, 4), (falcon, 8)])
def test_a_model_that_transposes_or_reorders_its_weights(tmp_path, log, make, layers):
    make().to(DTYPE).save_pretrained(tmp_path / "dense")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=NibblemmConfig("w4a16-g64")
    )
    model.save_pretrained(tmp_path / "saved")
    model = from_pretrained(tmp_path / "saved", dtype="float32")
    for folder, options in (("saved", {}), ("dense", scheme("w4a16-g64"))):
        with serving(tmp_path / folder, **options) as llm:
            assert_agrees(llm, model)
        assert f"{layers} in w4a16-g64" in log[-1]


def test_a_dense_checkpoint_is_quantized_as_it_loads(tmp_path, log):
    model = llama().to(DTYPE)
    model.save_pretrained(tmp_path)
    schemes = {"*.0.mlp.*": None, "*down_proj": "lut4-g64", "*": "nf4-g64"}
    quantize_model(model, {"lm_head": None} | schemes, search=True)
    with serving(tmp_path, **scheme(schemes, search=True)) as llm:
        assert_agrees(llm, model.float())
        assert layer_of(llm, "model.layers.1.mlp.gate_up_proj").weight.nbytes < 1024 * 256 * 0.6
    assert "5 in nf4-g64; 3 dense; 1 in lut4-g64" in log[-1]


@pytest.mark.long
def test_a_classifier_is_dense_and_so_keeps_its_bias(tmp_path, log):
    """vLLM casts a bias that follows the weight to the weight's dtype."""
    quantize_model(model := llama(transformers.LlamaForSequenceClassification), "w4a16-g64")
    model.save_pretrained(tmp_path)
    bias = torch.tensor([0.5, -0.25])
    with serving(tmp_path, runner="pooling") as llm:
        llm.apply_model(lambda served: served.load_weights([("score.bias", bias)]))
        (found,) = llm.classify([{"prompt_token_ids": TOKENS}], use_tqdm=False)
    wanted = (model(torch.tensor([TOKENS])).logits[0] + bias).softmax(-1)
    assert found.outputs.probs == pytest.approx(wanted.tolist(), abs=0.01 if ON_GPU else 1e-4)
    assert "8 in w4a16-g64; 1 dense" in log[-1]


@pytest.mark.long
def test_latent_attention_absorbs_the_exact_weight(tmp_path, monkeypatch):
    """It stops once the weights are loaded, since attention of this kind cannot run on a CPU."""
    from vllm.model_executor.layers.attention import mla_attention

    def stop(layer, dtype, *_, **__):
        absorbed.append(mla_attention.get_and_maybe_dequant_weights(layer, dtype).cpu())
        raise InterruptedError

    absorbed, sizes = [], {"num_key_value_heads": 4, "q_lora_rank": 128, "first_k_dense_replace": 2}
    quantize_model(model := llama(transformers.DeepseekV3ForCausalLM, **sizes), "w8a8")
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(mla_attention, "split_kv_b_proj", stop)
    with pytest.raises(InterruptedError), serving(tmp_path):
        pass
    wanted = model.model.layers[0].self_attn.kv_b_proj.weight.dequantize(DTYPE)
    torch.testing.assert_close(absorbed[0], wanted)


def test_random_weights_need_no_files(tmp_path, log):
    model = llama()
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(tmp_path)
    with serving(tmp_path, load_format="dummy", **scheme("w4a8")) as llm:
        assert served(llm)[1].isfinite().all()
    assert "8 in w4a8" in log[-1]


def test_random_weights_for_a_quantized_checkpoint_are_refused(tmp_path):
    quantize_model(model := llama(), "w4a8")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dummy needs"), serving(tmp_path, load_format="dummy"):
        pass


def test_a_reload_keeps_the_addresses_and_takes_the_values(tmp_path):
    models = llama(), llama()
    for index, model in enumerate(models):
        quantize_model(model, "w4a16-g64")
        model.save_pretrained(tmp_path / str(index))
    with serving(tmp_path / "0") as llm:
        address = layer_of(llm, "lm_head").weight.data_ptr()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "1")})
        assert layer_of(llm, "lm_head").weight.data_ptr() == address
        assert_agrees(llm, models[1])


@pytest.mark.parametrize(
    ("saved", "layer", "blamed"), [(True, "o_proj", "o_proj"), (False, "q_proj", "qkv_proj")]
)
def test_a_reload_of_a_part_of_a_layer_is_refused(tmp_path, monkeypatch, saved, layer, blamed):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")  # as with LoRA; the other mode checks
    model, key = llama(), f"model.layers.0.self_attn.{layer}.weight"
    update = {"weights_iterator": [(key, model.get_parameter(key).data.clone())]}
    if saved:
        quantize_model(model, "w4a16-g64")
    model.save_pretrained(tmp_path)
    with (
        serving(tmp_path, **({} if saved else scheme("w4a16-g64"))) as llm,
        pytest.raises(ValueError, match=f"{blamed}: only some of its tensors came"),
    ):
        llm.collective_rpc("reload_weights", kwargs=update)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the checkpoint is dense, so it needs a scheme"),
        ({"additional_config": {"nibblemm": "w4a8"}}, "they may be scheme, search, quantize_x"),
        (scheme("w5a5"), "w5a5"),
        (scheme("w4a8", search="no"), "search is 'no'"),
        (scheme({"*.up_prj": None, "*": "w4a8"}), "'\\*.up_prj' matches the name of no linear"),
        (scheme({"*q_proj": "w8a8", "*": "w4a8"}), "joins .*q_proj and .* need the same scheme"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message), serving(tmp_path, **options):
        pass


def test_a_scheme_for_a_quantized_checkpoint_is_refused(tmp_path):
    quantize_model(model := llama(), "w4a8")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantized already"), serving(tmp_path, **scheme("w8a8")):
        pass


def test_a_weight_that_is_not_finite_is_refused(tmp_path):
    model = llama()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    model.save_pretrained(tmp_path)
    with (
        pytest.raises(ValueError, match=r"1.mlp.gate_up_proj: "),
        serving(tmp_path, **scheme("w8a8")),
    ):
        pass
