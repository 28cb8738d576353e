"""Mixtures of experts, on one rank."""

import re

import checkpoints
import pytest
import torch
from engines import (
    COMPILED,
    DTYPE,
    SETTINGS,
    TOKENS,
    assert_agrees,
    assert_no_request_compiles,
    layer_of,
    on_a_gpu,
    scheme,
    served,
    serving,
    slow,
)
from mixtures import attention_for, mixture, quantized, reference, write, write_stacks

long = pytest.mark.long
FIRST = "model.layers.0.mlp.experts.routed_experts"


@pytest.mark.parametrize(
    ("kind", "layout", "name"),
    [
        ("Qwen3Moe", lambda: checkpoints.gptq(3, act_order=True), "w3a16-g64-zp"),
        slow("Mixtral", checkpoints.compressed_w4a16, "w4a16-g128"),
        slow("DeepseekV3", checkpoints.fp8_blocks, "fp8-b128"),
        slow("Qwen2Moe", checkpoints.awq, "w4a16-g128-zp"),
        slow("Llama4", checkpoints.compressed_w4a16, "w4a16-g128"),
        slow("Qwen3Moe", lambda: checkpoints.gptq(2), "w2a16-g64-zp"),
        slow("Qwen3Moe", lambda: checkpoints.compressed_8_bits("int"), "w8a8"),
        slow("Qwen3Moe", checkpoints.fp8_static, "fp8"),
        slow("Mixtral", checkpoints.bitsandbytes, "nf4-g64"),
        slow("Qwen3Moe", checkpoints.modelopt, "nvfp4"),
        slow("Qwen3Moe", checkpoints.modelopt_fp8, "fp8"),
        slow("Qwen3Moe", lambda: checkpoints.auto_round("auto_round"), "w4a16-g64-zp"),
        slow("Qwen2Moe", lambda: checkpoints.compressed_fp4("nvfp4"), "nvfp4"),
        slow("Mixtral", lambda: checkpoints.compressed_fp4("mxfp4"), "mxfp4"),
    ],
)
def test_a_layer_for_each_expert(tmp_path, monkeypatch, log, kind, layout, name):
    write(tmp_path, layout(), mixture(kind))
    with serving(tmp_path, **attention_for(kind, monkeypatch)) as llm:
        assert_agrees(llm, reference(tmp_path), rounds_x=name.startswith(("fp8", "w8a8")))
    assert f"2 of experts in {name}" in log[-1]


@pytest.mark.parametrize(
    ("kind", "method", "name"),
    [
        ("GptOss", "mxfp4", "mxfp4"),
        slow("GptOss", "modelopt", "nvfp4"),
        slow("Llama4", "modelopt", "nvfp4"),
        slow("Llama4", "modelopt_fp8", "fp8"),
    ],
)
def test_stacks_of_other_tools(tmp_path, monkeypatch, log, kind, method, name):
    write_stacks(tmp_path, method, mixture(kind))
    with serving(tmp_path, **attention_for(kind, monkeypatch)) as llm:
        assert_agrees(llm, reference(tmp_path), rounds_x=name == "fp8")
    assert f"2 of experts in {name}" in log[-1]


@long
def test_a_reload_brings_stacks_and_their_biases(tmp_path, monkeypatch):
    for folder in (first := tmp_path / "first", second := tmp_path / "second"):
        folder.mkdir()
        write_stacks(folder, "mxfp4", mixture("GptOss"))
    with serving(first, **attention_for("GptOss", monkeypatch)) as llm:
        address = layer_of(llm, FIRST).gate_up_bias.data_ptr()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert layer_of(llm, FIRST).gate_up_bias.data_ptr() == address
        assert_agrees(llm, reference(second))


@long
@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("down_proj_bias", ": the checkpoint lacks a bias"),
        ("down_proj_scales", ".*scales is missing"),
    ],
)
def test_a_stack_that_lacks_a_tensor_is_refused(tmp_path, monkeypatch, lost, message):
    name, options = "model.layers.1.mlp.experts", attention_for("GptOss", monkeypatch)
    write_stacks(tmp_path, "mxfp4", mixture("GptOss"), lambda state: state.pop(f"{name}.{lost}"))
    with pytest.raises(ValueError, match=name + message), serving(tmp_path, **options):
        pass


USUAL = "w4a16-g64", "lut3-g32"


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("Qwen3Moe", *USUAL),
        *(slow(kind, *USUAL) for kind in ["GptOss", "Llama4", "Mixtral", "Qwen2Moe", "DeepseekV3"]),
        slow("GptOss", "mxfp4", "nvfp4"),
        slow("Qwen3Moe", "nvfp4", "mxfp4"),
    ],
)
def test_dense_checkpoints_and_saved_folders(tmp_path, monkeypatch, log, kind, first, second):
    schemes = {"*experts.down_proj": second, "*": first}
    model = quantized(kind, tmp_path, schemes)
    for folder, options in (("dense", scheme(schemes)), ("saved", {"quantization": None})):
        with serving(tmp_path / folder, **options, **attention_for(kind, monkeypatch)) as llm:
            assert_agrees(llm, model)
        assert f"2 of experts in {first} and {second}" in log[-1]


@long
@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_real_weights_replace_random_ones_in_place(tmp_path, monkeypatch, kind):
    model = quantized(kind, tmp_path, {"*": "w4a16-g64"})
    options = scheme("w4a16-g64") | attention_for(kind, monkeypatch)
    with serving(tmp_path / "dense", load_format="dummy", **options) as llm:
        assert served(llm, TOKENS[::-1])[1].isfinite().all()
        stack = layer_of(llm, FIRST).w2_weight
        address = stack.data_ptr()
        assert stack.nbytes == model.model.layers[0].mlp.experts.down_proj.nbytes
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        llm.collective_rpc("reload_weights")
        assert layer_of(llm, FIRST).w2_weight.data_ptr() == address
        assert_agrees(llm, model)


@long
def test_compiled_code_with_a_shared_expert(tmp_path):
    write(tmp_path, checkpoints.compressed_w4a16(), mixture("Qwen2Moe"))
    with serving(tmp_path, **COMPILED) as llm:
        for beside in ([], [TOKENS[:5]]):  # with two requests, a graph for four pads the batch
            assert_agrees(llm, reference(tmp_path), beside=beside)


@long
def test_batch_invariance(tmp_path, batch_invariant):
    write(tmp_path, checkpoints.compressed_w4a16(), mixture("Qwen3Moe", moe_intermediate_size=4096))
    with serving(tmp_path, enable_prefix_caching=False) as llm:
        layer = layer_of(llm, FIRST)
        with torch.device(layer.w2_weight.device):
            x, (weights, ids) = torch.randn(200, 256, dtype=DTYPE), torch.rand(200, 4).topk(2)
        whole = layer.forward_modular(x, weights, ids.int())
        for m in (1, 5, 64):
            assert torch.equal(
                layer.forward_modular(x[-m:], weights[-m:], ids[-m:].int()), whole[-m:]
            )


@on_a_gpu
def test_no_request_compiles_a_kernel(tmp_path):
    """Its scheme is no other test's, so that the cache holds none of these kernels."""
    mixture("Qwen3Moe").save_pretrained(tmp_path)
    assert_no_request_compiles(tmp_path, **scheme({"*.experts.*": "nf2-g32"}))


@on_a_gpu
def test_experts_keep_a_kernel_of_vllm_that_is_asked_for(tmp_path, log):
    write(tmp_path, checkpoints.compressed_w4a16(), mixture("Qwen3Moe"))
    kernels = SETTINGS["kernel_config"] | {"moe_backend": "triton"}
    with serving(tmp_path, kernel_config=kernels) as llm:
        assert_agrees(llm, reference(tmp_path))
    assert re.search(r"2 of experts by vLLM's \w+ \(--moe-backend triton\)", log[-1])


def reorder_a_gate(state):
    key = "model.layers.1.mlp.experts.2.gate_proj.g_idx"
    state[key] = state[key].flip(0)


def drop_an_expert(state):
    for key in [key for key in state if "1.mlp.experts.3." in key]:
        del state[key]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (reorder_a_gate, {}, "1.mlp.experts: an expert's gate and up must be one product"),
        slow(drop_an_expert, {}, "1.mlp.experts: the checkpoint lacks its weight, or a part"),
        (None, {"enable_lora": True}, "0.mlp.experts: nibblemm cannot run experts with LoRA"),
    ],
)
def test_what_neither_can_run_is_refused(tmp_path, change, options, message):
    write(tmp_path, checkpoints.gptq(4, act_order=True), mixture("Qwen3Moe"), change)
    with pytest.raises(ValueError, match=message), serving(tmp_path, **options):
        pass
