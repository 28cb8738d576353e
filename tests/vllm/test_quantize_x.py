"""The options `quantize_x` and `min_rows`, and checkpoints that were made for an FP8 X."""

import checkpoints
import mixtures
import pytest
import torch
from engines import (
    COMPILED,
    DTYPE,
    assert_agrees,
    assert_no_request_compiles,
    layer_of,
    on_a_gpu,
    scheme,
    serving,
    slow,
)

import nibblemm as nm
from nibblemm.checkpoints import _config
from nibblemm.torch import from_pretrained, quantize_inputs


def options(**given):
    return {"additional_config": {"nibblemm": given}}


@pytest.mark.parametrize("how", [{}, slow(COMPILED)])
def test_only_batches_with_enough_rows_round_x(tmp_path, log, how):
    checkpoints.write(tmp_path, checkpoints.gptq(4, act_order=True))
    quantize_inputs(model := from_pretrained(tmp_path, dtype="float32"), min_rows=8)
    with serving(tmp_path, **options(quantize_x="int8", min_rows=8), **how) as llm:
        assert_agrees(llm, model, new=1, rounds_x=True)
        layer = layer_of(llm, "model.layers.0.mlp.down_proj")
        (w,) = layer.quant_method.weights(layer)
        x = torch.randn(8, 512, dtype=DTYPE, device=w.device)
        assert torch.equal(layer.quant_method.apply(layer, x), nm.linear(x, w, quantize_x="int8"))
        assert torch.equal(layer.quant_method.apply(layer, x[:7]), nm.linear(x[:7], w))
    assert "8 in w4a16-g64-zp with int8 X from 8 rows" in log[-1]


@pytest.mark.long
def test_under_batch_invariance_every_batch_rounds_x(tmp_path, batch_invariant, log):
    checkpoints.write(tmp_path, checkpoints.bitsandbytes())
    quantize_inputs(model := from_pretrained(tmp_path, dtype="float32"), min_rows=0)
    with serving(tmp_path, **options(quantize_x="int8")) as llm:
        assert_agrees(llm, model, rounds_x=True)
    assert "with int8 X from 0 rows" in log[-1]


def narrow_experts(state):
    for key in [key for key in state if ".experts." in key and key.endswith(".weight")]:
        n, k = state[key].shape
        state[key] = checkpoints.words(n, k // 8).view(torch.int8)
        state[f"{key}_scale_inv"] = checkpoints.scales(4, n, k // 128)
        state[key.replace(".weight", ".input_scale")] = torch.ones(1)


def test_w4afp8(tmp_path, monkeypatch, log):
    monkeypatch.setattr(_config, "has_fp8_cores", lambda _: True)
    layout = checkpoints.fp8_blocks()[0], {"quant_method": "w4afp8"}
    mixtures.write(tmp_path, layout, mixtures.mixture("Qwen3Moe"), narrow_experts)
    with serving(tmp_path) as llm:
        assert_agrees(llm, mixtures.reference(tmp_path), rounds_x=True)
    assert "2 of experts in w4a16-g128 with fp8 X from 96 rows" in log[-1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        slow({"quantize_x": "int8"}, "quantize_x: w8a8 cannot take it"),
        slow({"quantize_x": "int4"}, "it must be 'int8', 'fp8' or None"),
        slow({"min_rows": "many"}, "min_rows is 'many'"),
    ],
)
def test_refusals(tmp_path, given, message):
    checkpoints.write(tmp_path, checkpoints.compressed_8_bits("int"))
    with pytest.raises(ValueError, match=message), serving(tmp_path, **options(**given)):
        pass


@on_a_gpu
def test_no_request_compiles_a_kernel(tmp_path):
    checkpoints.llama().save_pretrained(tmp_path)
    assert_no_request_compiles(tmp_path, **scheme("nf2-g32", quantize_x="int8", min_rows=30))
