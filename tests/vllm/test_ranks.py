"""Tensor parallelism, on small models."""

import checkpoints
import pytest
import transformers
from checkpoints import llama, write
from engines import DTYPE, assert_agrees, on_two_ranks, scheme, serving

from nibblemm.torch import from_pretrained, quantize_model

pytestmark = on_two_ranks


def test_act_order_whose_permutation_crosses_the_cuts(tmp_path):
    """Both ranks hold the one head of K and V."""
    model = llama(attention_bias=True, num_key_value_heads=1)
    write(tmp_path, checkpoints.gptq(3, act_order=True), model)
    with serving(tmp_path, tensor_parallel_size=2) as llm:
        assert_agrees(llm, from_pretrained(tmp_path, dtype="float32"))


@pytest.mark.long
def test_a_quantized_head_rotations_and_projections_that_were_saved_joined(tmp_path):
    model = llama(transformers.Phi3ForCausalLM)
    quantize_model(model, {"*o_proj": "w4a16-h64", "*down_proj": "lut2x2-g32", "*": "nf4-g64"})
    model.save_pretrained(tmp_path)
    with serving(tmp_path, tensor_parallel_size=2) as llm:
        assert_agrees(llm, model)


@pytest.mark.long
def test_real_weights_replace_random_ones(tmp_path):
    model = llama().to(DTYPE)
    model.save_pretrained(tmp_path)
    quantize_model(model, {"lm_head": None, "*": "w4a16-g64"})
    options = scheme("w4a16-g64") | {"tensor_parallel_size": 2, "load_format": "dummy"}
    with serving(tmp_path, **options) as llm:
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        llm.collective_rpc("reload_weights")
        assert_agrees(llm, model.float())


@pytest.mark.long
def test_a_cut_inside_a_group_is_refused(tmp_path, capfd):
    write(tmp_path, checkpoints.awq(), llama(intermediate_size=384))
    with pytest.raises(Exception, match="failed"), serving(tmp_path, tensor_parallel_size=2):
        pass
    assert "down_proj: K = 384 over 2 ranks cuts inside a group of 128" in capfd.readouterr().out
