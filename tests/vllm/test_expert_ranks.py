"""Mixtures of experts under tensor parallelism and expert parallelism."""

import checkpoints
import pytest
from engines import assert_agrees, on_two_ranks, scheme, serving
from mixtures import attention_for, mixture, quantized, reference, write, write_stacks

pytestmark = [on_two_ranks, pytest.mark.long]
CUT = {"tensor_parallel_size": 2}
DEALT = CUT | {"enable_expert_parallel": True}


@pytest.mark.parametrize(
    ("kind", "layout", "ranks"),
    [
        ("Qwen3Moe", lambda: checkpoints.gptq(4, act_order=True), CUT),
        ("Qwen2Moe", checkpoints.compressed_w4a16, DEALT | {"enable_ep_weight_filter": True}),
        ("Qwen3Moe", lambda: checkpoints.compressed_fp4("nvfp4"), CUT),
        ("Qwen3Moe", checkpoints.modelopt, DEALT),
    ],
)
def test_a_layer_for_each_expert(tmp_path, kind, layout, ranks):
    write(tmp_path, layout(), mixture(kind))
    with serving(tmp_path, **ranks) as llm:
        assert_agrees(llm, reference(tmp_path))


@pytest.mark.parametrize(
    ("layout", "group"),
    [
        (lambda: checkpoints.gptq(4, act_order=True), 64),
        (lambda: checkpoints.compressed_fp4("mxfp4"), 32),
    ],
)
def test_unequal_shares(tmp_path, layout, group):
    write(tmp_path, layout(), mixture("Qwen3Moe", moe_intermediate_size=3 * group))
    with serving(tmp_path, **CUT) as llm:
        assert_agrees(llm, reference(tmp_path))


@pytest.mark.parametrize(
    ("kind", "method", "ranks"),
    [
        ("GptOss", "mxfp4", CUT),
        ("GptOss", "mxfp4", DEALT),
        ("GptOss", "modelopt", CUT),
        ("Llama4", "modelopt", DEALT),
    ],
)
def test_stacks_of_other_tools(tmp_path, monkeypatch, kind, method, ranks):
    """MXFP4's five groups make unequal shares."""
    write_stacks(tmp_path, method, mixture(kind, intermediate_size=160))
    with serving(tmp_path, **ranks, **attention_for(kind, monkeypatch)) as llm:
        assert_agrees(llm, reference(tmp_path))


@pytest.mark.parametrize(
    ("kind", "folder", "ranks"),
    [
        ("GptOss", "dense", CUT),
        ("GptOss", "saved", CUT),
        ("GptOss", "saved", DEALT),
        ("Llama4", "dense", DEALT),
        ("Mixtral", "saved", {"pipeline_parallel_size": 2}),
    ],
)
def test_stacks(tmp_path, monkeypatch, kind, folder, ranks):
    model = quantized(kind, tmp_path, {"*": "w4a16-g64"})
    options = scheme("w4a16-g64") if folder == "dense" else {}
    with serving(tmp_path / folder, **ranks, **options, **attention_for(kind, monkeypatch)) as llm:
        assert_agrees(llm, model)
