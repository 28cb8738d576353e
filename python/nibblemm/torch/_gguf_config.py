"""The config of a transformers model, from a GGUF file's metadata.

It starts from transformers' tables. They pass over settings that they do not know, and leave the
config's defaults, which are some other model's. So the rest is read here, or the file is refused.
"""

from collections.abc import Mapping
from typing import Any

from nibblemm.checkpoints._gguf_file import Contents, Stored
from nibblemm.torch._gguf_rope import USUAL_BASE, rope_parameters
from nibblemm.torch._gguf_settings import Settings

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "phi3": "phi3",
    "gpt-oss": "gpt_oss",
    "t5encoder": "t5",
}
"""With the name of each one's table in transformers."""
_WITH_OWN_STEPS = ("qwen35", "qwen35moe", "lfm2")
"""For these, transformers has functions that make the config and convert the tensors."""

_EMBEDDING = "token_embd.weight"
_WINDOW = {"attention.sliding_window": "sliding_window"}
_EXPERT_WIDTH = {"expert_feed_forward_length": "moe_intermediate_size"}
_MORE_KEYS = {
    "qwen2moe": _EXPERT_WIDTH
    | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    "qwen3moe": _EXPERT_WIDTH,
    "gpt-oss": _WINDOW | {"expert_feed_forward_length": "intermediate_size"},
    "gemma2": {"attn_logit_softcapping": "attn_logit_softcapping"},
}
_OPTIONAL = (
    *("vocab_size", "attention.head_count_kv", "attention.key_length", "decoder_start_token_id"),
    *("rope.dimension_count", "rope.freq_base", "sliding_window"),
)
"""Of the keys in the tables: those that have a default, or are read apart."""
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""No file holds Gemma's scale of attention. llama.cpp tells the size that differs by its depth."""


def architecture_of(file: Contents) -> str:
    name = file.metadata.get("general.architecture")
    if name not in (known := (*ARCHITECTURES, *_WITH_OWN_STEPS)):
        raise ValueError(
            f"its architecture is {name!r}; supported: {', '.join(known)}. For a model of "
            "diffusers', pass model_class"
        )
    return str(name)


def _from_tables(architecture: str, settings: Settings) -> dict[str, Any]:
    from transformers.integrations import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING

    kind = ARCHITECTURES[architecture]
    table = GGUF_CONFIG_MAPPING[kind] | _MORE_KEYS.get(architecture, {})
    values = {key: settings.number(name) for name, key in table.items() if name not in _OPTIONAL}
    for token in ("bos", "eos", "padding"):
        values[f"{token[:3]}_token_id"] = settings.get(f"tokenizer.ggml.{token}_token_id")
    return {"model_type": kind} | GGUF_CONFIG_DEFAULTS_MAPPING.get(kind, {}) | values


def _of_t5(settings: Settings, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """umT5 differs in having a position bias in every block."""
    settings.own("attention.layer_norm_rms_epsilon")  # the same as the table's epsilon
    is_umt5 = "enc.blk.1.attn_rel_b.weight" in tensors
    return {
        "model_type": "umt5" if is_umt5 else "t5",
        "architectures": ["UMT5EncoderModel" if is_umt5 else "T5EncoderModel"],
        "d_kv": settings.number("attention.key_length"),
        "feed_forward_proj": "gated-gelu" if "enc.blk.0.ffn_gate.weight" in tensors else "relu",
    }


def _of_decoder(
    architecture: str, settings: Settings, tensors: Mapping[str, Stored]
) -> dict[str, Any]:
    heads = settings.number("attention.head_count")
    share = settings.number("embedding_length") // heads
    head = settings.number("attention.key_length", share)
    rope = rope_parameters(settings, tensors, head, may_be_partial=architecture == "phi3")
    values = {
        "head_dim": head,
        "num_key_value_heads": settings.number("attention.head_count_kv", heads),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    if architecture in ("llama", "qwen3", "qwen3moe") and "blk.0.attn_q.bias" in tensors:
        values["attention_bias"] = True
    if architecture == "llama":
        if "blk.0.ffn_up.bias" in tensors:
            values["mlp_bias"] = True
        used = settings.number("expert_used_count", None)
        if count := settings.number("expert_count", None):
            values |= {"model_type": "mixtral", "num_local_experts": count}
            values["num_experts_per_tok"] = used or settings.number("expert_used_count")
    if architecture == "phi3":
        values["sliding_window"] = settings.number("attention.sliding_window", None)
        values["original_max_position_embeddings"] = settings.number(
            "rope.scaling.original_context_length", settings.number("context_length")
        )
    if architecture == "gpt-oss":
        rope["truncate"] = False  # as in its own config; no file holds this
    if architecture in _LAYERS_OF_27B:
        is_27b = settings.number("block_count") == _LAYERS_OF_27B[architecture]
        values["query_pre_attn_scalar"] = share if is_27b else head
        values["final_logit_softcapping"] = settings.number("final_logit_softcapping", None)
    if architecture == "gemma3":
        local = {"rope_type": "default"}
        local |= {"rope_theta": settings.number("rope.freq_base_swa", USUAL_BASE)}
        values["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
        values["model_type"] = "gemma3_text"
    return values


def end_tokens(file: Contents) -> list[int]:
    """Of the text, of a turn of a chat, and of a message that awaits a tool."""
    ids = (file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    return list(dict.fromkeys(token for token in ids if isinstance(token, int)))


def config_of(file: Contents) -> Any:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    architecture, tensors = architecture_of(file), file.tensors
    settings = Settings(file.metadata, architecture)
    if _EMBEDDING not in tensors:
        raise ValueError(f"the tensor {_EMBEDDING} is missing")
    if (blocks := settings.number("block_count")) > len(tensors):
        raise ValueError(f"block_count is {blocks}, but it holds only {len(tensors)} tensors")
    if architecture in _WITH_OWN_STEPS:
        from transformers.integrations.gguf import get_gguf_config

        values = get_gguf_config(settings, tuple(tensors))
    elif architecture == "t5encoder":
        values = _from_tables(architecture, settings) | _of_t5(settings, tensors)
    else:
        values = _from_tables(architecture, settings) | _of_decoder(architecture, settings, tensors)
    settings.check_all_read()
    if "architectures" not in values:
        values["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[values["model_type"]]]
    return AutoConfig.for_model(**values | {"vocab_size": tensors[_EMBEDDING].shape[0]})
