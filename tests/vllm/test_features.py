"""The plug-in beside vLLM's other features, and where it stands aside."""

import subprocess
import sys

import checkpoints
import pytest
import torch
from checkpoints import llama, write, write_state
from engines import (
    COMPILED,
    DTYPE,
    ON_GPU,
    TOKENS,
    assert_agrees,
    assert_no_request_compiles,
    on_a_gpu,
    scheme,
    served,
    serving,
)

import nibblemm as nm
from nibblemm.torch import from_pretrained, quantize_model


def test_lora(tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    write(tmp_path, checkpoints.gptq(4, act_order=True))
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(from_pretrained(tmp_path, dtype="float32"), config)
    model.save_pretrained(tmp_path / "lora")
    with serving(tmp_path, enable_lora=True, max_lora_rank=8) as llm:
        assert_agrees(llm, model, lora_request=LoRARequest("a", 1, str(tmp_path / "lora")))
        with model.disable_adapter():
            assert_agrees(llm, model)


@pytest.mark.long
def test_a_quantized_draft_beside_a_target_that_has_a_scheme(tmp_path, log):
    model, draft = llama().to(DTYPE), llama(num_hidden_layers=1)
    model.save_pretrained(tmp_path / "target")
    quantize_model(model, {"lm_head": None, "*": "w8a16"})
    quantize_model(draft, "nf4-g64")
    draft.save_pretrained(tmp_path / "draft")
    guessing = {"method": "draft_model", "model": str(tmp_path / "draft")}
    guessing |= {"num_speculative_tokens": 2}
    with serving(tmp_path / "target", speculative_config=guessing, **scheme("w8a16")) as llm:
        assert_agrees(llm, model.float())
    assert "4 in nf4-g64" in log[-1]


@pytest.mark.long
def test_offloading_says_that_it_leaves_our_layers(tmp_path, log):
    write(tmp_path, checkpoints.awq())
    with serving(tmp_path, cpu_offload_gb=1) as llm:
        assert_agrees(llm, from_pretrained(tmp_path, dtype="float32"))
    assert log[0] == "--cpu-offload-gb moves none of nibblemm's layers off the GPU"


def test_batch_invariance(tmp_path, batch_invariant):
    """Of our layers. On a CPU, vLLM's others make no such promise."""
    quantize_model(model := llama(intermediate_size=4096), "w4a16-g128")
    model.save_pretrained(tmp_path)
    with serving(tmp_path, enable_prefix_caching=False) as llm:
        (layer,) = llm.apply_model(lambda m: m.get_submodule("model.layers.0.mlp.down_proj"))
        x = torch.randn(300, 4096, dtype=DTYPE, device=layer.weight.device)
        whole = layer.quant_method.apply(layer, x)
        for m in (1, 5, 64):
            assert torch.equal(layer.quant_method.apply(layer, x[-m:]), whole[-m:])
        if ON_GPU:
            assert torch.equal(served(llm, beside=[TOKENS[::-1] * 9] * 3)[1], served(llm)[1])


@pytest.mark.parametrize("name", ["w8a8", "w4a8-g32", "fp8"])
def test_compiled_code_rounds_x_as_the_library_does(name):
    from nibblemm.vllm._products import _row_codes

    w, x = nm.quantize(torch.randn(8, 64), name), torch.randn(50, 64) * torch.rand(50, 1) * 1e3
    x[7] = 0
    codes, scales = _row_codes(x, w._format.x_code_dtype)
    wanted_codes, wanted_scales = nm.quantize_activations(x, w)
    assert torch.equal(codes.float(), wanted_codes.float())
    assert torch.equal(scales, wanted_scales)


@pytest.mark.long
def test_compiled_code_is_not_shared_by_weights_of_other_formats(tmp_path):
    """The two checkpoints have one config and one name, and only their tensors differ."""
    for act_order in (False, True):
        tensors, config = checkpoints.gptq(4, act_order)
        write(tmp_path, (tensors, config | {"desc_act": False}))
        with serving(tmp_path, **COMPILED) as llm:
            assert_agrees(llm, from_pretrained(tmp_path, dtype="float32"))


@pytest.mark.long
@pytest.mark.parametrize("kind", ["int", "float"])
def test_compiled_code_quantizes_x(tmp_path, kind):
    write(tmp_path, checkpoints.compressed_8_bits(kind), llama(attention_bias=True))
    with serving(tmp_path, **COMPILED) as llm:
        assert_agrees(llm, from_pretrained(tmp_path, dtype="float32"), rounds_x=True)


@on_a_gpu
def test_no_request_compiles_a_kernel(tmp_path):
    """Its scheme is no other test's, so that the cache holds none of these kernels."""
    llama().save_pretrained(tmp_path)
    assert_no_request_compiles(tmp_path, **scheme("nf3-g32"))


@on_a_gpu
def test_a_layer_that_we_cannot_serve_keeps_the_kernel_of_vllm(tmp_path, log):
    model = llama()
    ours, config = checkpoints.compressed_w4a16(targets=["re:.*self_attn"])
    theirs, other = checkpoints.compressed_8_bits("int", False, targets=["re:.*mlp"])
    config["config_groups"] |= other["config_groups"]
    state = dict(model.state_dict())
    for name, shape in checkpoints.linear_layers(model).items():
        tensors = theirs(*shape) if "mlp" in name else ours(*shape)
        del state[f"{name}.weight"]
        state |= {f"{name}.{member}": tensor for member, tensor in tensors.items()}
    write_state(tmp_path, model, state, config | {"format": "mixed-precision"})
    with serving(tmp_path, quantization=None) as llm:
        tokens, wanted = served(llm)
    with serving(tmp_path) as llm:
        torch.testing.assert_close(served(llm, tokens, 1)[1][:-1], wanted, rtol=0, atol=0.25)
    reason = "asymmetric activations are not supported"
    assert f"4 by vLLM's CompressedTensorsLinearMethod ({reason}); 4 in w4a16-g128" in log[-1]


def test_stacked_experts_reach_vllm_as_they_are_whatever_their_name():
    from nibblemm.vllm._checkpoint import Checkpoint

    name = "model.layers.0.block_sparse_moe.input_linear"
    make, config = checkpoints.compressed_8_bits("float")
    state = {f"{name}.{member}": torch.stack([t, t]) for member, t in make(64, 64).items()}
    checkpoint = Checkpoint(config, {key: [*t.shape] for key, t in state.items()}, True)
    passed = dict(checkpoint.decode(state.items(), torch.device("cpu"), DTYPE))
    assert all(passed[key] is tensor for key, tensor in state.items())
    assert checkpoint.refused == {name: "stacked tensors"}


@pytest.mark.parametrize(
    ("method", "settings", "kept", "what"),
    [
        ("quark", {}, "quark", "quark,"),
        ("modelopt", {"quant_algo": "MXFP8"}, "modelopt_mxfp8", "(quant_algo is 'mxfp8'"),
        ("auto-round", {"data_type": "mx_fp"}, "inc", "(data_type is 'mx_fp'"),
        (
            "modelopt",
            {"quant_algo": "NVFP4", "weight_scale_encoding": "a"},
            "modelopt_fp4",
            "scales",
        ),
        ("mxfp4", {}, "mxfp4", "this model's kind of mxfp4"),
    ],
)
def test_a_method_that_we_cannot_read_stays_with_vllm(tmp_path, log, method, settings, kept, what):
    from vllm.config import ModelConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    model = llama()
    write_state(tmp_path, model, model.state_dict(), {"quant_method": method} | settings)
    assert ModelConfig(str(tmp_path), quantization="nibblemm").quantization == kept
    (line,) = log
    assert what in line
    assert line.endswith("so every layer keeps vLLM's own kernel")


UNASKED = """
import sys
from vllm.config import ModelConfig
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.plugins import load_general_plugins

create_model = BaseModelLoader.create_model
load_general_plugins()
assert "nibblemm" in QUANTIZATION_METHODS
assert ModelConfig(sys.argv[1]).quantization == "compressed-tensors"
assert BaseModelLoader.create_model is create_model
assert "nibblemm.torch" not in sys.modules
"""


def test_it_changes_nothing_unless_asked_for(tmp_path):
    write(tmp_path, checkpoints.compressed_w4a16())
    subprocess.run([sys.executable, "-c", UNASKED, tmp_path], check=True)


def test_an_untested_release_is_named(tmp_path, monkeypatch, log):
    import vllm
    from vllm.model_executor.parameter import ModelWeightParameter

    llama().save_pretrained(tmp_path)
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    with serving(tmp_path, **scheme("w8a16")):
        assert log[0] == "nibblemm was tested with vLLM 0.36, and this is 0.99.0"
    monkeypatch.setattr(ModelWeightParameter, "__init__", lambda self: None)
    message = r"tested with vLLM 0.36, and does not fit vLLM 0.99.0: .*unexpected keyword"
    with pytest.raises(RuntimeError, match=message), serving(tmp_path, **scheme("w8a16")):
        pass
