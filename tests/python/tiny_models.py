"""Small language models. transformers is imported late, so that collecting the suite is quick."""

import torch

import nibblemm as nm
from nibblemm.torch import Linear

IDS = torch.tensor([[3, 14, 15, 9, 26, 5]])


def tiny(kind, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    if kind not in ("gpt2", "falcon"):
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 1}
    config = AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes, **options)
    return AutoModelForCausalLM.from_config(config).eval()


_SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
_SIZES |= {"intermediate_size": 32, "moe_intermediate_size": 32, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 32, "num_experts_per_tok": 2, "num_local_experts": 4, "pad_token_id": 0}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
_ROUTING = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
MIXTURES = {
    "mixtral": {},
    "qwen3_moe": {},
    "deepseek_v3": _LATENT | _ROUTING | {"v_head_dim": 32},
    # Its first stack is square, so that no shape gives a missing transposition away.
    "gpt_oss": {"swiglu_limit": 1.5},
    "llama4_text": {"intermediate_size_mlp": 32},
}


@torch.no_grad()
def mixture(kind, **options):
    """Its experts are large enough to decide the logits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = _SIZES | MIXTURES.get(kind, {}) | options
    config = AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if any(part in name for part in (".experts.", ".gate.", ".router.")):
            parameter.normal_(std=0.2)
    return model


def stacks_of(model):
    return {n: w for n, w in model.named_parameters() if isinstance(w, nm.Weight) and w.ndim == 3}


def from_pretrained(folder, scheme=None, **options):
    from transformers import AutoModelForCausalLM

    from nibblemm.torch.transformers import NibblemmConfig

    if scheme:
        options["quantization_config"] = NibblemmConfig(scheme)
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def is_quantized(module):
    return isinstance(module, Linear) and isinstance(module.weight, nm.Weight)


def schemes_of(model):
    return {name: m.weight.scheme for name, m in model.named_modules() if is_quantized(m)}
