"""Whole checkpoints: a small Llama whose down projection is a layer that another tool wrote."""

import json

import pytest
import torch
from folders import GPTQ, INDEX, LAYER, TOKENS, llama, write, write_case
from makers import assert_decodes_as_its_maker_does, layer_of, read
from oracle import relative_error, rotate

from nibblemm.compat import flute
from nibblemm.torch import Linear, from_pretrained

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("case", "shards", "tolerance"),
    [
        (GPTQ, 3, 1e-5),
        ("awq-g32", 1, 1e-5),
        ("bitsandbytes-nf4-b64-nested", 3, 1e-5),
        ("compressed-w4a16-zp", 1, 1e-5),
        ("compressed-w8a8", 2, 1e-2),  # the dense model does not round its activations
        ("fp8-block", 1, 5e-2),
        ("autoround-4bit", 1, 1e-5),
        ("bitsandbytes-int8", 2, 1e-5),
        ("modelopt-fp8-block", 1, 1e-5),
    ],
)
def test_a_checkpoint_loads_runs_and_saves_again(case, shards, tolerance, tmp_path):
    options = {"mlp_bias": True, "tie_word_embeddings": shards > 1}
    dense = write_case(tmp_path, case, options, shards=shards)
    model = from_pretrained(tmp_path)
    assert_decodes_as_its_maker_does(model.get_submodule(LAYER).weight, case)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (shards > 1)
    logits = model(TOKENS).logits
    assert relative_error(logits, dense(TOKENS).logits) < tolerance
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(from_pretrained(tmp_path / "ours")(TOKENS).logits, logits)


def test_the_device_the_dtype_and_the_class(device, tmp_path):
    dense = write_case(tmp_path)
    options = {"device": device, "dtype": torch.bfloat16, "model_class": transformers.AutoModel}
    with pytest.warns(UserWarning, match=r"no use for 1 of the tensors, such as lm_head\.weight"):
        model = from_pretrained(tmp_path, **options)
    hidden = model(TOKENS.to(device)).last_hidden_state
    assert (hidden.dtype, hidden.device) == (torch.bfloat16, device)
    assert model.layers[0].mlp.down_proj.weight.scales().dtype == torch.float16
    assert relative_error(hidden, dense.model(TOKENS).last_hidden_state) < 2e-2


def test_conv1d_and_the_files_of_old_autogptq(tmp_path):
    tensors, quantization = layer_of(GPTQ)
    config = transformers.GPT2Config(vocab_size=16, n_embd=32, n_layer=1, n_head=2, n_positions=8)
    dense, layer = transformers.GPT2LMHeadModel(config).eval(), "transformer.h.0.mlp.c_proj"
    dense.get_submodule(layer).weight.data = read(tensors, quantization).dequantize().T
    write(tmp_path, dense, tensors, None, layer)
    del quantization["quant_method"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(quantization))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    assert isinstance(model.get_submodule(layer), Linear)
    assert relative_error(model(TOKENS).logits, dense(TOKENS).logits) < 1e-5
    assert model.generate(TOKENS).shape == (1, 7)


def test_saved_names_are_renamed_as_transformers_does(tmp_path):
    tensors, quantization = layer_of(GPTQ)
    text = llama(read(tensors, quantization).dequantize())
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
    vision = transformers.CLIPVisionConfig(num_hidden_layers=1, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text.config)
    dense = transformers.LlavaForConditionalGeneration(config).eval()
    dense.model.language_model = text.model

    def to_old_names(state):
        for key in list(state):
            old = key.replace("model.language_model", "language_model.model")
            state[old.removeprefix("model.")] = state.pop(key)

    layer = LAYER.replace("model", "model.language_model")
    write(tmp_path, dense, tensors, quantization, layer, change=to_old_names)
    assert relative_error(from_pretrained(tmp_path)(TOKENS).logits, dense(TOKENS).logits) < 1e-5


def test_higgs(tmp_path):
    indices = torch.randint(256, (128, 64), dtype=torch.uint8)
    scales, grid = (torch.rand(128, 2) / 20).half(), torch.randn(256, 2).half()
    *tensors, metadata = flute.prepare_data_transposed(
        indices, scales, grid, 4, 64, 2, torch.float16, torch.device("cpu")
    )
    tensors = dict(zip(("weight", "scales", "tables", "tables2"), tensors, strict=True))
    tensors["tables2"] = tensors["tables2"].view(torch.float16)
    config = transformers.HiggsConfig(
        bits=4, group_size=64, hadamard_size=128, tune_metadata={LAYER: metadata.to_dict()}
    )
    rotated = grid[indices.long()].flatten(1).double() * scales.repeat_interleave(64, 1)
    write(tmp_path, dense := llama(rotate(rotated, 128).float()), tensors, config.to_dict())
    assert relative_error(from_pretrained(tmp_path)(TOKENS).logits, dense(TOKENS).logits) < 1e-5


def setting(key, value):
    return lambda state: state.update({key: value})


def moving(target):
    def change(state):
        for member in ("qweight", "qzeros", "scales", "g_idx"):
            state[f"{target}.{member}"] = state[f"{LAYER}.{member}"].clone()

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop(f"{LAYER}.qzeros"), f"{LAYER}: the tensor qzeros is missing"),
        (lambda state: state.pop("model.norm.weight"), "the tensor model.norm.weight is missing"),
        (lambda state: state.pop("lm_head.weight"), "the tensor lm_head.weight is missing"),
        (setting(f"{LAYER}.scales", torch.ones(4, 31)), f"{LAYER}: scales has the shape"),
        (setting(f"{LAYER}.scales", torch.full((4, 32), torch.nan)), f"{LAYER}: scales.*finite"),
        (setting(f"{LAYER}.bias", torch.ones(32)), f"{LAYER}.bias: .* no use for it"),
        (setting(f"{LAYER}.weight", torch.ones(32, 128)), f"{LAYER}.weight: .* no use for it"),
        (setting("lm_head.input.smooth", torch.ones(32)), "the layer lm_head has no use for it"),
        (setting("model.norm.bias", torch.ones(32)), "the layer model.norm has no use for it"),
        (setting("lm_head.weight", torch.ones(16, 33)), r"lm_head.weight: it is \[16, 33\]"),
        (setting("lm_head.weight", torch.ones(16, 32).char()), "lm_head.weight: .* no scales"),
        (moving("lm_head"), r"lm_head: it is \(32, 128\) in the checkpoint, but \(16, 32\)"),
        (moving("model.embed_tokens"), "embed_tokens: it is quantized, but is no linear layer"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(change, message, tmp_path):
    write_case(tmp_path, change=change)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_scales_for_the_kv_cache_are_passed_over(tmp_path):
    tensors, config = layer_of("compressed-w4a16-zp")
    config["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    names = "k_scale", "v_scale", "k_zero_point", "q_scale", "v_proj.v_scale", "k_proj.output_scale"
    scales = {f"model.layers.0.self_attn.{name}": torch.rand(1) for name in names}
    dense = llama(read(tensors, config).dequantize())
    write(tmp_path, dense, tensors, config, change=lambda state: state.update(scales))
    assert relative_error(from_pretrained(tmp_path)(TOKENS).logits, dense(TOKENS).logits) < 1e-5


def test_a_bias_of_zeros_is_no_bias(tmp_path):
    write_case(tmp_path, change=setting(f"{LAYER}.bias", torch.zeros(32)))
    assert from_pretrained(tmp_path).get_submodule(LAYER).bias is None


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../part-0.safetensors", "outside the checkpoint's folder"),
        ("{parent}/part-0.safetensors", "outside the checkpoint's folder"),
        ("absent.safetensors", "absent.safetensors is missing"),
        ("part-1.safetensors", "not in its shard"),
        ("config.json", "not a whole safetensors file"),
    ],
)
def test_a_bad_shard_is_refused(shard, message, tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_case(folder, shards=2)
    (tmp_path / "part-0.safetensors").write_bytes((folder / "part-0.safetensors").read_bytes())
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["model.embed_tokens.weight"] = shard.format(parent=tmp_path)
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (None, "it is not quantized"),
        ({"quant_method": "aqlm"}, "quant_method is 'aqlm'"),
        ({"quant_method": "gptq", "dynamic": 1}, f"{LAYER}: the quantization config is malformed"),
        ({"quant_method": "bitsandbytes"}, f"{LAYER} has no use for it"),
    ],
)
def test_another_kind_of_checkpoint_is_refused(quantization, message, tmp_path):
    write(tmp_path, llama(torch.ones(32, 128)), layer_of(GPTQ)[0], quantization)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        from_pretrained(tmp_path / "absent")
