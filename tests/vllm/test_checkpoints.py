"""Other tools' checkpoints, on one rank."""

import functools
import json

import checkpoints
import pytest
import torch
import transformers
from checkpoints import llama, write
from engines import ON_GPU, assert_agrees, layer_of, serving, slow
from safetensors.torch import save_file

from nibblemm.torch import from_pretrained

QKV = "model.layers.0.self_attn.qkv_proj"


def reference(folder):
    return from_pretrained(folder, dtype="float32")


@pytest.mark.parametrize(
    ("layout", "scheme", "parts"),
    [
        (lambda: checkpoints.gptq(4, act_order=True), "w4a16-g64-zp", 3),
        (lambda: checkpoints.gptq(3), "w3a16-g64-zp", 1),
        (lambda: checkpoints.gptq(2), "w2a16-g64-zp", 1),
        (checkpoints.awq, "w4a16-g128-zp", 1),
        (checkpoints.compressed_w4a16, "w4a16-g128", 1),
        (lambda: checkpoints.compressed_8_bits("int"), "w8a8", 1),
        (lambda: checkpoints.compressed_8_bits("float"), "fp8", 1),
        (checkpoints.fp8_blocks, "fp8-b128", 1),
        (checkpoints.fp8_static, "fp8", 3),
        (checkpoints.bitsandbytes, "nf4-g64", 1),
        slow(checkpoints.llm_int8, "w8a16", 1),
        slow(checkpoints.modelopt_fp8, "fp8", 3),
        slow(lambda: checkpoints.auto_round("auto_round"), "w4a16-g64-zp", 1),
        (lambda: checkpoints.auto_round("auto_round:auto_awq"), "w4a16-g128-zp", 1),
        (checkpoints.higgs, "lut4x2-g64-h128", 1),
        (lambda: checkpoints.compressed_fp4("nvfp4"), "nvfp4", 1),
        (lambda: checkpoints.compressed_fp4("mxfp4"), "mxfp4", 1),
    ],
)
def test_each_layout_gives_the_logits_of_transformers(tmp_path, log, layout, scheme, parts):
    write(tmp_path, layout(), llama(attention_bias=True))
    with serving(tmp_path) as llm:
        assert_agrees(llm, reference(tmp_path), rounds_x=scheme.startswith(("fp8", "w8a8")))
        assert len(layer_of(llm, QKV).quant_method.formats) == parts
    (line,) = log
    assert line.endswith(f"Layers: 8 in {scheme}; 1 dense")


def test_settings_in_a_file_of_their_own(tmp_path, log):
    tensors, config = checkpoints.gptq(4)
    write(tmp_path, (tensors, None))
    del config["quant_method"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(config))
    with serving(tmp_path) as llm:
        assert_agrees(llm, reference(tmp_path))
    assert "8 in w4a16-g64-zp" in log[-1]


def add_cache_scales(state, template="{x}_scale"):
    for layer in range(2):
        for x, scale in (("k", 0.25), ("v", 0.5)):
            state[f"model.layers.{layer}.self_attn.{template.format(x=x)}"] = torch.tensor([scale])


def test_vllm_gets_the_scales_for_its_cache(tmp_path):
    tensors, config = checkpoints.compressed_w4a16()
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    write(tmp_path, (tensors, config | {"kv_cache_scheme": cache}), change=add_cache_scales)
    # FlashAttention would need CUTLASS's Python package, which requirements.py leaves out.
    with serving(tmp_path, attention_backend="TRITON_ATTN" if ON_GPU else None) as llm:
        attention = layer_of(llm, "model.layers.1.self_attn.attn")
        assert attention.kv_cache_dtype == "fp8"
        assert (attention._k_scale.item(), attention._v_scale.item()) == (0.25, 0.5)


def test_scales_that_vllm_cannot_load_need_an_unquantized_cache(tmp_path):
    write(tmp_path, checkpoints.llm_int8(), change=add_cache_scales)
    message = r"the KV cache is fp8, but .* such as model.layers.0.self_attn.k_scale"
    with pytest.raises(ValueError, match=message), serving(tmp_path, kv_cache_dtype="fp8"):
        pass
    with serving(tmp_path) as llm:
        assert_agrees(llm, reference(tmp_path))


def test_modelopt_with_its_own_file_and_scales_for_the_cache(tmp_path, log):
    add_scales = functools.partial(add_cache_scales, template="{x}_proj.{x}_scale")
    write(tmp_path, (checkpoints.modelopt()[0], None), change=add_scales)
    settings = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
    config = {"producer": {"name": "modelopt"}, "quantization": settings | {"exclude_modules": []}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    with serving(tmp_path) as llm:
        assert_agrees(llm, reference(tmp_path))
    assert log[-1].endswith("8 in nvfp4; 1 dense")


def test_a_config_that_names_no_method(tmp_path, log):
    tensors, config = checkpoints.bitsandbytes()
    del config["quant_method"]
    write(tmp_path, (tensors, config))
    with serving(tmp_path) as llm:
        assert_agrees(llm, reference(tmp_path))
    assert "8 in nf4-g64" in log[-1]


def test_a_file_that_the_index_leaves_out_does_not_count(tmp_path):
    write(tmp_path, checkpoints.compressed_w4a16())
    model = reference(tmp_path)
    save_file(llama().state_dict(), tmp_path / "model.safetensors")
    with serving(tmp_path) as llm:
        assert_agrees(llm, model)


def test_a_model_that_vllm_implements_itself(tmp_path, log):
    write(tmp_path, checkpoints.gptq(4, act_order=True), llama(transformers.MistralForCausalLM))
    with serving(tmp_path, model_impl="vllm") as llm:
        assert_agrees(llm, reference(tmp_path))
    assert "8 in w4a16-g64-zp" in log[-1]


def test_projections_that_the_checkpoint_holds_joined(tmp_path, log):
    write(tmp_path, checkpoints.gptq(4, act_order=True), llama(transformers.Phi3ForCausalLM))
    with serving(tmp_path) as llm:
        assert_agrees(llm, reference(tmp_path))
    assert "8 in w4a16-g64-zp" in log[-1]


def leave_dense(*names):
    def change(state):
        for name in names:
            k, n = state[f"{name}.qweight"].shape
            for member in ("qweight", "qzeros", "scales"):
                del state[f"{name}.{member}"]
            state[f"{name}.weight"] = torch.randn(8 * n, k) * checkpoints.SPREAD

    return change


def test_dense_layers_stay_dense_even_as_a_part_of_a_joined_one(tmp_path, log):
    dense = "model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"
    write(tmp_path, checkpoints.awq(), change=leave_dense(*dense))
    with serving(tmp_path) as llm:
        assert_agrees(llm, reference(tmp_path))
    assert "6 in w4a16-g128-zp; 3 dense" in log[-1]


def without(ending):
    return lambda state: [state.pop(key) for key in list(state) if ending in key]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("0.mlp.up_proj.qzeros"), "0.mlp.up_proj: the tensor qzeros is missing"),
        (without("1.self_attn.v_proj"), "1.self_attn.qkv_proj: the checkpoint lacks its weight"),
        (without("_proj"), "no safetensors file holds a quantized layer"),
    ],
)
def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, change, message):
    write(tmp_path, checkpoints.awq(), change=change)
    with pytest.raises(ValueError, match=message), serving(tmp_path):
        pass


def test_codes_with_no_scales_are_refused(tmp_path):
    write(tmp_path, checkpoints.fp8_blocks(), change=without("0.self_attn.q_proj.weight_scale"))
    with pytest.raises(ValueError, match=r"qkv_proj: it is torch.float8.*no"), serving(tmp_path):
        pass
