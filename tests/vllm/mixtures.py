"""Small mixtures of experts, and checkpoints that hold a layer for each expert."""

import torch
import transformers
from checkpoints import fp4, linear_layers, llama, modelopt, modelopt_fp8, write_state
from engines import DTYPE, ON_GPU

from nibblemm.torch import from_pretrained, quantize_model

EXPERTS, WIDTH = 4, 256
KEPT_DENSE = "lm_head", "gate", "router", "kv_b_proj"
"""By vLLM. If transformers had them quantized, it would round their X where vLLM does not."""
_DEEPSEEK = {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1, "q_lora_rank": 128}
_DEEPSEEK |= {"first_k_dense_replace": 0, "num_key_value_heads": 4}
_DEEPSEEK |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # only vLLM reads these
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}
_LOCAL = {"num_local_experts": EXPERTS, "intermediate_size": WIDTH}
KINDS = {
    "Mixtral": _LOCAL,
    "Qwen2Moe": _QWEN | {"shared_expert_intermediate_size": 512},
    "Qwen3Moe": _QWEN | {"norm_topk_prob": True},
    "DeepseekV3": _DEEPSEEK | {"moe_intermediate_size": WIDTH},
    "GptOss": _LOCAL | {"head_dim": 64},
    "Llama4": _LOCAL | {"head_dim": 64, "intermediate_size_mlp": 512, "num_experts_per_tok": 1},
}


@torch.no_grad()
def mixture(kind, **options):
    """A token's first values choose its experts, by margins that no rounding can cross."""
    settings = {"num_experts_per_tok": 2} | KINDS[kind] | options
    model = llama(getattr(transformers, f"{kind}ForCausalLM"), **settings)
    table = model.get_input_embeddings().weight.normal_()
    table[:, :EXPERTS] = torch.rand(len(table), EXPERTS).argsort() * 12 - 18
    for index, block in enumerate(model.model.layers):
        for name, parameter in block.named_parameters():
            if name.endswith((".gate.weight", ".router.weight")):
                parameter.copy_(torch.eye(*parameter.shape).roll(index, 0) / 10)
            elif name.endswith("router.bias"):
                parameter.zero_()
        if kind == "GptOss":  # so that its clamps matter
            block.mlp.experts.gate_up_proj_bias.normal_(0, 5)
            block.mlp.experts.down_proj.div_(10)
    return model


def attention_for(kind, monkeypatch):
    """Options for a kind of attention that every device runs, in the tests' dtype."""
    if kind == "DeepseekV3":
        monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    return {"attention_backend": "TRITON_ATTN"} if kind == "GptOss" and ON_GPU else {}


def write(folder, layout, model, change=None):
    """An expert's gate and up see the same X, so they get
    the same permutation and activation scale."""
    (tensors, config), state = layout, dict(model.state_dict())
    shapes = {n: s for n, s in linear_layers(model).items() if not n.endswith(KEPT_DENSE)}
    is_mixtral = model.config.model_type == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    for name in shapes:
        del state[f"{name}.weight"]
    for name in [key.removesuffix(".down_proj") for key in state if key.endswith("down_proj")]:
        del state[f"{name}.gate_up_proj"]
        shape = state.pop(f"{name}.down_proj").shape[1:]
        hidden, width = shape[::-1] if model.config.model_type == "llama4_text" else shape
        for e in range(EXPERTS):
            shapes |= {f"{name}.{e}.{part}": (width, hidden) for part in (gate, up)}
            shapes[f"{name}.{e}.{down}"] = hidden, width
    for name, shape in shapes.items():
        state |= {f"{name}.{member}": t.contiguous() for member, t in tensors(*shape).items()}
        for member in ("g_idx", "input_scale") if name.endswith(up) and "experts" in name else ():
            if f"{name}.{member}" in state:
                state[f"{name}.{member}"] = state[f"{name.removesuffix(up)}{gate}.{member}"]
    if is_mixtral:
        state = {key.replace(".mlp.", ".block_sparse_moe."): t for key, t in state.items()}
    if change:
        change(state)
    if "ignore" in config:
        config = config | {"ignore": ["lm_head", "re:.*(gate|router)$"]}
    write_state(folder, model, state, config)


def write_stacks(folder, method, model, change=None):
    """Experts that are saved together. ModelOpt quantizes attention and its cache too."""
    tensors, config = modelopt_fp8() if method == "modelopt_fp8" else modelopt()
    state = dict(model.state_dict())
    for key in [key for key in state if key.endswith("_proj")]:
        shape = state.pop(key).mT.shape
        if method == "mxfp4":
            pairs, groups, _ = fp4("mxfp4", *shape)
            groups -= 3 * key.endswith("down_proj")  # keeps the routers' margins
            state |= {f"{key}_blocks": pairs.unflatten(-1, (-1, 16)), f"{key}_scales": groups}
        else:
            members = {m: t.mT.contiguous() if t.ndim else t for m, t in tensors(*shape).items()}
            factor = "weight_scale_2" if method == "modelopt" else "weight_scale"
            members[factor] /= 8 if key.endswith("down_proj") else 1
            state[key] = members.pop("weight")
            state |= {f"{key}_{member}": t for member, t in members.items()}
    for name, shape in linear_layers(model).items() if method != "mxfp4" else ():
        if "self_attn" in name:
            state |= {f"{name}.{member}": t for member, t in tensors(*shape).items()}
        if name.endswith(("k_proj", "v_proj")):
            state[f"{name}.{name[-6]}_scale"] = torch.ones(())
    if change:
        change(state)
    write_state(folder, model, state, config if method != "mxfp4" else {"quant_method": method})


def quantized(kind, folder, schemes):
    """Saves it in `folder`, as dense and as saved. What vLLM keeps dense is left so."""
    model = mixture(kind).to(DTYPE)
    model.save_pretrained(folder / "dense")
    dense = {name: None for name in (*linear_layers(model), "lm_head") if name.endswith(KEPT_DENSE)}
    quantize_model(model, dense | schemes)
    model.save_pretrained(folder / "saved")
    return model.float()


def reference(folder):
    return from_pretrained(folder, dtype="float32")
