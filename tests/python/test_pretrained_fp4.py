"""FP4 checkpoints of gpt-oss's and ModelOpt's. test_pretrained_compressed.py has the third kind."""

import json

import pytest
import torch
from folders import write_state
from makers import read
from oracle import relative_error
from test_fp4 import E2M1
from tiny_models import IDS, mixture, stacks_of

import nibblemm as nm
from nibblemm.checkpoints._config import reader_for
from nibblemm.torch import from_pretrained

EXPERTS = "model.layers.0.mlp.experts"
MXFP4 = {"quant_method": "mxfp4"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def nvfp4(*shape):
    """ModelOpt's tensors for a random matrix or stack [..., N, K], and its values."""
    codes = random_bytes(*shape, high=16)
    scales = random_bytes(*shape[:-1], shape[-1] // 16, low=90, high=127).view(torch.float8_e4m3fn)
    factor = (1 + torch.rand(())) / 4000
    dense = E2M1[codes.long()] * scales.float().repeat_interleave(16, -1) * factor
    tensors = {"weight": codes[..., ::2] + 16 * codes[..., 1::2], "weight_scale": scales}
    return tensors | {"weight_scale_2": factor, "input_scale": torch.rand(())}, dense


def gpt_oss():
    dense = mixture("gpt_oss", intermediate_size=96)
    state = dense.state_dict()
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        count, k, n = state.pop(name).shape
        state[f"{name}_blocks"] = random_bytes(count, n, k // 32, 16)
        state[f"{name}_scales"] = random_bytes(count, n, k // 32, low=120, high=125)
    return dense, state, MXFP4


def modelopt(kind="gpt_oss"):
    """The dense model is left with the values. Its K projection is dense, but has a cache scale."""
    dense = mixture(kind, intermediate_size=48, moe_intermediate_size=48)
    state = dense.state_dict() | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}

    def put(name, values):
        tensors, decoded = nvfp4(*values.shape)
        values.copy_(decoded)
        state.update({f"{name}.{member}": tensor for member, tensor in tensors.items()})

    for key in list(state):
        if key.endswith("q_proj.weight"):
            put(key.removesuffix(".weight"), state[key])
        elif key.endswith("_proj") and kind == "qwen3_moe":
            owner, _, name = key.rpartition(".")
            parts = ("down_proj",) if name == "down_proj" else ("gate_proj", "up_proj")
            for e, matrix in enumerate(state.pop(key)):
                for part, values in zip(parts, matrix.chunk(len(parts)), strict=True):
                    put(f"{owner}.{e}.{part}", values)
        elif key.endswith("_proj"):
            tensors, decoded = nvfp4(*state[key].mT.shape)
            state[key].copy_(decoded.mT)
            state[key] = tensors.pop("weight").mT
            state |= {f"{key}_{m}": t.mT if t.ndim else t for m, t in tensors.items()}
    return dense, state, MODELOPT


def assert_same_model(model, dense, count):
    weights = {n: w for n, w in model.named_parameters() if isinstance(w, nm.Weight)}
    assert len(weights) == count
    assert all(torch.equal(w, dense.get_parameter(name)) for name, w in weights.items())
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 1e-5


def test_gpt_oss_gives_what_transformers_decodes(tmp_path):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    dense, state, config = gpt_oss()
    write_state(tmp_path, dense, state, config)
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    model = from_pretrained(tmp_path)
    twin = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert_same_model(model, twin.float(), 2)  # transformers 5.17 leaves the stacks in bf16
    gate_up, saved = stacks_of(model)[f"{EXPERTS}.gate_up_proj"], f"{EXPERTS}.gate_up_proj"
    assert torch.equal(gate_up.scales()[:, 96:], state[f"{saved}_scales"][:, 1::2])
    tensors = {member: state[f"{saved}_{member}"][2, ::2] for member in ("blocks", "scales")}
    assert torch.equal(read(tensors, config).codes(), gate_up.codes()[2, :96])


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_modelopt(kind, tmp_path):
    dense, state, config = modelopt(kind)
    write_state(tmp_path, dense, state, config)
    model = from_pretrained(tmp_path)
    assert_same_model(model, dense, 3)
    model.save_pretrained(tmp_path / "ours")
    assert_same_model(from_pretrained(tmp_path / "ours"), dense, 3)


def test_modelopts_config_may_be_a_file_of_its_own_or_name_no_method(tmp_path):
    dense, state, _ = modelopt()
    settings = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}
    write_state(tmp_path, dense, state, settings)
    assert_same_model(from_pretrained(tmp_path), dense, 3)
    write_state(tmp_path, dense, state, None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_same_model(from_pretrained(tmp_path), dense, 3)


@pytest.mark.parametrize(
    ("make", "key", "damage", "message"),
    [
        (gpt_oss, "down_proj_scales", None, "the tensor scales is missing"),
        (gpt_oss, "down_proj_blocks", None, "the tensor blocks is missing"),
        (gpt_oss, "down_proj_blocks", lambda t: t[..., :8], "blocks has the shape"),
        (gpt_oss, "down_proj_blocks", lambda t: t[:3], "scales has the shape"),
        (gpt_oss, "down_proj_scales", lambda t: t.float(), "scales is torch.float32"),
        (gpt_oss, "down_proj_scales", lambda t: t | 255, "expert 0: .* NaN"),
        (gpt_oss, "down_proj_", lambda t: t[:3], r"it is \(3, 64, 96\) in the checkpoint"),
        (gpt_oss, "gate_up_proj_", lambda t: t[:, 1:], "it has 191 rows"),
        (modelopt, "down_proj_weight_scale_2", None, "the tensor weight_scale_2 is missing"),
        (modelopt, "down_proj_weight_scale_2", torch.neg, "weight_scale_2 is -"),
        (modelopt, "down_proj_weight_scale", lambda t: t[..., 1:], "weight_scale has the shape"),
    ],
)
def test_a_damaged_stack_is_named(make, key, damage, message, tmp_path):
    dense, state, config = make()
    whole = f"{EXPERTS}.{key}"
    for name in [whole] if whole in state else [f"{whole}blocks", f"{whole}scales"]:
        tensor = state.pop(name)
        state |= {name: damage(tensor)} if damage else {}
    write_state(tmp_path, dense, state, config)
    with pytest.raises(ValueError, match=rf"{EXPERTS}.\w+_proj: {message}"):
        from_pretrained(tmp_path)


def compressed(scheme="nvfp4", **changes):
    weights = {"type": "float", "num_bits": 4, "group_size": 16} | changes
    groups = {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}
    return {"quant_method": "compressed-tensors", "format": f"{scheme}-pack-quantized"} | groups


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'nvfp4_awq'"),
        (MODELOPT | {"group_size": 32}, "group_size is 32"),
        (compressed("mxfp4"), "group_size is 16"),
        (compressed(symmetric=False), "symmetric is False"),
        (compressed(actorder="group"), "actorder is 'group'"),
    ],
)
def test_an_unsupported_config_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        reader_for(config).check(config)
    with pytest.raises(ValueError, match=message):
        read({}, config)


def test_a_layer_of_compressed_tensors_is_checked():
    tensors, dense = nvfp4(5, 64)
    factor = tensors.pop("weight_scale_2")
    tensors |= {"weight_packed": tensors.pop("weight"), "weight_global_scale": 1 / factor}
    assert relative_error(read(tensors, compressed()).dequantize(), dense) < 2**-22
    for change, message in [
        ({"weight_global_scale": torch.zeros(1)}, "weight_global_scale is 0.0"),
        ({"weight_global_scale": torch.ones(2)}, "weight_global_scale has the shape"),
        ({"weight_packed": tensors["weight_packed"][:, :16]}, "weight_scale has the shape"),
        ({"weight_g_idx": torch.arange(64)}, "it has weight_g_idx"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(tensors | change, compressed())
    with pytest.raises(ValueError, match="it has weight_global_scale"):
        read(tensors, compressed("mxfp4", group_size=32))
