"""transformers and peft are imported inside the tests, so that collecting the suite stays quick."""

import copy
import json

import pytest
import torch
from oracle import dequantized_twin, relative_error, run_python
from safetensors.torch import load_file, save_file
from tiny_models import IDS, from_pretrained, schemes_of, tiny

from nibblemm.torch import load_model, quantize_model, save_model

PARTS = ["lm_head", "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"]


@pytest.mark.parametrize(("kind", "layers"), [("llama", 14), ("gpt2", 8), ("mixtral", 8)])
def test_quantize_while_loading_then_save_and_reload(kind, layers, tmp_path):
    dense = tiny(kind)
    dense.save_pretrained(tmp_path / "dense")
    model = from_pretrained(tmp_path / "dense", {"*.1.*": "w4a16-g32-zp-h64", "*": "nf4-g32"})
    assert len(schemes_of(model)) == layers
    logits = model(IDS).logits
    assert relative_error(logits, dequantized_twin(dense, model)(IDS).logits) < 1e-5
    model.save_pretrained(tmp_path / "quantized", max_shard_size="20KB")
    again = from_pretrained(tmp_path / "quantized")
    assert schemes_of(again) == schemes_of(model)
    assert torch.equal(again(IDS).logits, logits)


def test_loading_onto_a_device_in_bfloat16_keeps_fp32_scales(device, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "dense")
    options = {"device_map": str(device), "dtype": torch.bfloat16}
    model = from_pretrained(tmp_path / "dense", "w8a8", **options)
    model.save_pretrained(tmp_path / "quantized")
    again = from_pretrained(tmp_path / "quantized", **options)
    weight = again.model.layers[0].mlp.up_proj.weight
    assert (weight.device, weight.scales().dtype) == (device, torch.float32)
    wanted = model(IDS.to(device)).logits
    assert torch.equal(again(IDS.to(device)).logits, wanted)
    options["device_map"] = dict.fromkeys(PARTS, str(device)) | {"model.layers.1": "cpu"}
    offloaded = from_pretrained(tmp_path / "quantized", **options)
    assert torch.equal(offloaded(IDS.to(device)).logits, wanted)


def test_a_new_head_stays_dense(tmp_path):
    from transformers import AutoModelForSequenceClassification as Classifier

    from nibblemm.torch.transformers import NibblemmConfig

    tiny("llama").save_pretrained(tmp_path)
    model = Classifier.from_pretrained(tmp_path, quantization_config=NibblemmConfig("w8a8"))
    assert len(schemes_of(model)) == 14
    model(IDS).logits.sum().backward()
    assert model.score.weight.grad.any()


@pytest.fixture
def checkpoint(tmp_path):
    model = tiny("llama")
    quantize_model(model, "w4a16-g32")
    model.save_pretrained(tmp_path)
    return model, tmp_path


def test_a_model_quantized_in_place_saves_and_loads_with_or_without_its_head(checkpoint):
    from transformers import AutoModel

    model, folder = checkpoint
    assert torch.equal(from_pretrained(folder)(IDS).logits, model(IDS).logits)
    assert torch.equal(AutoModel.from_pretrained(folder)(IDS)[0], model.model(IDS)[0])


def test_a_forgotten_import_is_an_error(checkpoint):
    program = """
import sys, transformers
try:
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError as error:
    print("refused:", error)
"""
    assert "mismatch" in run_python("-c", program, checkpoint[1])


def test_a_missing_tensor_or_a_newer_version_is_named(checkpoint):
    _, folder = checkpoint
    state = load_file(folder / "model.safetensors")
    del state["model.layers.1.mlp.up_proj.scales"]
    save_file(
        {name: tensor.clone() for name, tensor in state.items()}, folder / "model.safetensors"
    )
    with pytest.raises(ValueError, match=r"lacks model.layers.1.mlp.up_proj.scales"):
        from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["format_version"] = 3
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format version is 3"):
        from_pretrained(folder)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_load_model_into_an_empty_model(kind, tmp_path):
    import accelerate

    model = tiny(kind)
    quantize_model(model, "w4a8")
    save_model(model, tmp_path / "model.safetensors")
    with accelerate.init_empty_weights():
        empty = tiny(kind)
    load_model(empty, tmp_path / "model.safetensors")
    assert torch.equal(empty(IDS).logits, model(IDS).logits)


def test_a_whole_model_compiles_and_offloads(checkpoint, tmp_path):
    import accelerate

    model, _ = checkpoint
    wanted = model(IDS).logits
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert relative_error(compiled(IDS, use_cache=False).logits, wanted) < 1e-6
    places = dict.fromkeys(PARTS, "cpu") | {"model.layers.1": "disk"}
    accelerate.dispatch_model(model, places, offload_dir=tmp_path / "offload")
    assert model.model.layers[1].mlp.up_proj.packed.is_meta
    assert torch.equal(model(IDS).logits, wanted)


def test_lora_trains_as_it_does_on_the_dequantized_model():
    import peft

    dense = tiny("llama")
    model = copy.deepcopy(dense)
    quantize_model(model, "nf4-g32")
    losses = []
    for base in (dequantized_twin(dense, model), model):
        torch.manual_seed(1)
        tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
        optimizer = torch.optim.Adam(tuned.parameters(), lr=0.02)
        losses.append([])
        for _ in range(8):
            loss = tuned(IDS, labels=IDS).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[-1].append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert losses[1][-1] < 0.9 * losses[1][0]


@pytest.mark.parametrize("route", ["quantize_model", "save_pretrained", "save_model"])
def test_t5_keeps_its_largest_outputs_in_fp32(route, device, tmp_path):
    import accelerate
    from transformers import T5Config, T5EncoderModel

    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    dense = T5EncoderModel(T5Config(vocab_size=50, feed_forward_proj="gated-gelu", **sizes)).eval()
    dense.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 2e5
    dense.save_pretrained(tmp_path)
    model = T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
    quantize_model(model, "w8a16-g32")
    if route == "save_pretrained":
        model.save_pretrained(tmp_path)
        model = T5EncoderModel.from_pretrained(tmp_path)
    elif route == "save_model":
        save_model(model, tmp_path / "whole.safetensors")
        with accelerate.init_empty_weights():
            model = T5EncoderModel(dense.config).eval()
        load_model(model, tmp_path / "whole.safetensors")
    assert relative_error(model.to(device)(IDS.to(device))[0], dense(IDS)[0]) < 0.02


def test_a_config_quantizes_falcon_and_refuses_to_quantize_nothing(tmp_path):
    tiny("falcon").save_pretrained(tmp_path)
    assert len(schemes_of(from_pretrained(tmp_path, "w8a16"))) == 8
    with pytest.raises(ValueError, match="no layer of FalconForCausalLM would be quantized"):
        from_pretrained(tmp_path, {"*": None})


def test_parameters_count_as_dense_ones_and_take_their_packed_size(checkpoint):
    model, _ = checkpoint
    assert model.num_parameters() == tiny("llama").num_parameters()
    assert model.get_memory_footprint(False) == quantize_model(model, "w8a8").bytes_after


def test_adding_tokens_keeps_the_old_logits(checkpoint):
    model, _ = checkpoint
    before = model(IDS).logits
    model.resize_token_embeddings(56)
    assert relative_error(model(IDS).logits[..., :50], before) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("route", ["quantize_model", "from_pretrained"])
def test_dequantize_gives_a_model_that_needs_no_nibblemm(kind, route, tmp_path):
    dense = tiny(kind)
    dense.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, "nf4-g32" if route == "from_pretrained" else None)
    quantize_model(model.base_model, "nf4-g32")
    wanted = model(IDS).logits
    model.dequantize().half().float().save_pretrained(tmp_path)
    assert [type(m) for m in model.modules()] == [type(m) for m in dense.modules()]
    assert "nibblemm" not in (tmp_path / "config.json").read_text()
    assert relative_error(from_pretrained(tmp_path)(IDS).logits, wanted) < 2e-3


@pytest.fixture(scope="module")
def pretrained():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


@pytest.mark.parametrize("scheme", ["w4a16-g64", "nf4-g64", "w8a8"])
@torch.no_grad()
def test_a_pretrained_model_answers(pretrained, scheme):
    dense, tokenizer = pretrained
    model = copy.deepcopy(dense)
    quantize_model(model, scheme)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    assert "Paris" in tokenizer.decode(answer[0])
    wanted = dequantized_twin(dense, model)(answer).logits
    assert relative_error(model(answer).logits, wanted) < 1e-4
