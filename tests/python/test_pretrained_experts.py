"""Other tools' checkpoints that hold a layer for each expert.

The layers are random bytes. What one decodes to is up to its reader, which test_checkpoints.py
holds to the maker's decoder.
"""

import pytest
import torch
from folders import write_state
from makers import read
from oracle import relative_error
from tiny_models import IDS, mixture, stacks_of

from nibblemm.torch import from_pretrained

SIDE, COUNT = 128, 11  # so that the order of the experts' names is not that of their numbers
GROUPS = SIDE // 32
_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
CONFIGS = {
    "gptq": {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2", "desc_act": True},
    "awq": {"bits": 4, "group_size": 32, "version": "gemm"},
    "compressed-tensors": {"format": "pack-quantized", "config_groups": {"all": _GROUP}},
    "auto-round": {"bits": 4, "group_size": 32, "packing_format": "auto_round:auto_awq"},
    "fp8": {"weight_block_size": [128, 128]},
}
PARTS = {"mixtral": ("w1", "w3", "w2")}
TRANSPOSED = ("llama4_text", "gpt_oss")


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def random_layer(method, expert):
    scales = torch.rand(GROUPS, SIDE).half() / 32
    if method == "fp8":
        codes = torch.randn(SIDE, SIDE).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": torch.rand(1, 1) / 8}
    if method == "compressed-tensors":
        shape = torch.tensor([SIDE, SIDE])
        packed = words(SIDE, SIDE // 8)
        return {"weight_packed": packed, "weight_scale": scales.T, "weight_shape": shape}
    layer = {"qzeros": words(GROUPS, SIDE // 8), "scales": scales}
    if method in ("awq", "auto-round"):
        return layer | {"qweight": words(SIDE, SIDE // 8)}
    order = torch.randperm(SIDE, generator=torch.Generator().manual_seed(expert))
    if expert == 1:  # one that needs neither a permutation nor zero points
        order, layer["qzeros"] = torch.arange(SIDE), layer["qzeros"].fill_(0x88888888 - 2**32)
    own = {"qweight": words(SIDE // 8, SIDE), "g_idx": order // 32, "bias": torch.zeros(SIDE)}
    return layer | own


def checkpoint(kind, method):
    """A dense model with the decoded values, the state, the config, and each expert's weights."""
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), SIDE)
    dense = mixture(kind, num_local_experts=COUNT, n_routed_experts=COUNT, **sizes)
    config = {"quant_method": method} | CONFIGS[method]
    name, experts = next((n, m) for n, m in dense.named_modules() if n.endswith(".experts"))
    state = {key: value for key, value in dense.state_dict().items() if name not in key}
    weights = []
    for e in range(COUNT):
        parts = PARTS.get(kind, ("gate_proj", "up_proj", "down_proj"))
        layers = {part: random_layer(method, e) for part in parts}
        if kind == "gpt_oss":
            biases = *experts.gate_up_proj_bias[e].view(-1, 2).T, experts.down_proj_bias[e]
            state |= {
                f"{name}.{e}.{p}.bias": b.detach() for p, b in zip(parts, biases, strict=True)
            }
        for part, tensors in layers.items():
            state |= {f"{name}.{e}.{part}.{member}": t for member, t in tensors.items()}
        weights.append([read(tensors, config) for tensors in layers.values()])
        gate, up, down = (w.dequantize() for w in weights[-1])
        first = torch.stack([gate, up], 1 if kind == "gpt_oss" else 0).flatten(0, 1)
        for stack, matrix in (("gate_up_proj", first), ("down_proj", down)):
            getattr(experts, stack).data[e] = matrix.T if kind in TRANSPOSED else matrix
    if kind == "mixtral":
        state = {key.replace(".mlp.", ".block_sparse_moe."): value for key, value in state.items()}
    return dense, state, config, weights


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("mixtral", "gptq"),
        ("qwen3_moe", "awq"),
        ("llama4_text", "compressed-tensors"),
        ("deepseek_v3", "fp8"),
        ("gpt_oss", "auto-round"),
    ],
)
def test_experts_keep_their_codes(kind, method, tmp_path):
    dense, state, config, weights = checkpoint(kind, method)
    write_state(tmp_path, dense, state, config)
    model = from_pretrained(tmp_path, dtype=torch.float32)
    gate_up, down = stacks_of(model).values()
    codes = torch.stack([torch.cat([w.codes() for w in expert]) for expert in weights])
    assert torch.equal(torch.cat([gate_up.codes(), down.codes()], 1), codes)
    assert all(torch.equal(w, dense.get_parameter(n)) for n, w in stacks_of(model).items())
    logits = model(IDS).logits
    if method != "fp8":  # which also rounds the activations
        assert relative_error(logits, dense(IDS).logits) < 1e-5
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(from_pretrained(tmp_path / "ours")(IDS).logits, logits)


def _drop(state, part):
    for key in [key for key in state if part in key]:
        del state[key]


def _make_dense(state, experts):
    for e in experts:
        _drop(state, f".{e}.w2.")
        state[f"model.layers.0.block_sparse_moe.experts.{e}.w2.weight"] = torch.zeros(SIDE, SIDE)


def _change(state, member, change):
    key = f"model.layers.0.block_sparse_moe.experts.3.w1.{member}"
    state[key] = change(state[key])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: _drop(s, ".experts.3."), r"\(10, 256, 128\) in the checkpoint, but \(11,"),
        (lambda s: _drop(s, ".3.w3."), "gate_up_proj cannot be made of the saved tensors"),
        (lambda s: _make_dense(s, [3]), r"\(10, 128, 128\) in the checkpoint"),
        (lambda s: _make_dense(s, range(COUNT)), "but the experts' down_proj is not"),
        (lambda s: _change(s, "bias", torch.ones_like), "experts.3.w1 has no use for it"),
        (lambda s: _change(s, "g_idx", torch.Tensor.msort), "perm"),
    ],
)
def test_experts_that_make_no_stack_are_refused(damage, message, tmp_path):
    dense, state, config, _ = checkpoint("mixtral", "gptq")
    damage(state)
    write_state(tmp_path, dense, state, config)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "algorithm", "shape"),
    [("gpt_oss", "FP8", ()), ("llama4_text", "FP8_PER_CHANNEL_PER_TOKEN", (4,))],
)
def test_modelopts_stacks_in_fp8(kind, algorithm, shape, tmp_path):
    state, wanted = (dense := mixture(kind)).state_dict(), {}
    for key in [key for key in state if key.endswith("_proj")]:
        codes, scale = state[key].to(torch.float8_e4m3fn), torch.rand(shape) + 1
        state |= {key: codes, f"{key}_weight_scale": scale}
        state |= {} if shape else {f"{key}_input_scale": torch.tensor(0.25)}
        wanted[key] = codes.float() * scale.view(-1, 1, 1)
    write_state(tmp_path, dense, state, {"quant_method": "modelopt", "quant_algo": algorithm})
    stacks = stacks_of(from_pretrained(tmp_path))
    assert stacks.keys() == wanted.keys()
    for key, stack in stacks.items():
        assert torch.equal(stack, wanted[key])
        assert stack.x_scale() is None if shape else (stack.x_scale() == 0.25).all()
    write_state(tmp_path, dense, state, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"})
    with pytest.raises(ValueError, match="_proj: FP8_PB_WO is not supported for experts"):
        from_pretrained(tmp_path)


def test_a_quantized_3d_tensor_is_refused(tmp_path):
    dense, key = mixture("qwen3_moe"), "model.layers.0.mlp.experts.down_proj"
    state = dense.state_dict() | {f"{key}_scale_inv": torch.ones(4, 1, 1)}
    state[key] = state[key].to(torch.float8_e4m3fn)
    write_state(tmp_path, dense, state, {"quant_method": "fp8"} | CONFIGS["fp8"])
    with pytest.raises(ValueError, match=r"down_proj: .* experts must be a layer each"):
        from_pretrained(tmp_path)
