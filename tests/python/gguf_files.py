"""Small GGUF files, laid out as llama.cpp's converter does it."""

import re

import numpy as np
import pytest
import torch

gguf = pytest.importorskip("gguf")

TYPES = gguf.GGMLQuantizationType
_KEYS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def write(path, architecture, metadata, tensors, **options):
    """`tensors` are pairs of a type and its data. Keys go under the architecture's name."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        key = key if key.startswith("tokenizer") else f"{architecture}.{key}"
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored(values, kind="Q4_0"):
    """`values` is left with what the result decodes to. Only matrices are quantized."""
    kind = kind if values.ndim > 1 and values.shape[-1] % 32 == 0 else "F32"
    data = gguf.quantize(values.contiguous().numpy().copy(), TYPES[kind])
    values.copy_(torch.from_numpy(gguf.dequantize(data, TYPES[kind])))
    return kind, data


def random_blocks(kind, *shape):
    """Small bytes make finite scales in every type."""
    block, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    shape = (*shape[:-1], shape[-1] // block * size)
    return kind, np.random.default_rng(len(shape)).integers(1, 60, shape, np.uint8)


def decoded(kind, data):
    return torch.from_numpy(gguf.dequantize(data, TYPES[kind]))


def _parts(model, architecture, key, values):
    """Views of a tensor, by the names that the converter looks up."""
    if not (found := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", key)):
        key = key.replace(".dt_bias", ".dt_proj.bias").replace(".sinks", ".sinks.weight")
        return {key: values.squeeze()}
    names, is_oss = found[2].split("_"), architecture == "gpt-oss"
    values = values.mT if is_oss and not found[3] else values
    views = (
        [values[:, i :: len(names)] for i in range(2)] if is_oss else values.chunk(len(names), 1)
    )
    member = "bias" if found[3] else "weight"
    return {f"{found[1]}.{name}_proj.{member}": v for name, v in zip(names, views, strict=False)}


def exported(model, architecture):
    """The metadata that all models share, and the tensors. `model` becomes their dense twin."""
    config = model.config
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, tensors = gguf.get_tensor_name_map(code, config.num_hidden_layers), {}
    for key, parameter in model.named_parameters():
        for part, values in _parts(model, architecture, key, parameter.data).items():
            name = table.get_name(part, (".weight", ".bias"))
            is_dense = name.endswith("bias") or "gate_inp" in name
            kind, data = stored(values, "F32" if is_dense else "Q8_0" if "down" in name else "Q4_0")
            if architecture == "llama" and re.search(r"attn_[qk]\.", name):
                halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
                data = halves.swapaxes(1, 2).reshape(data.shape)
            is_shifted = architecture.startswith("gemma") and "norm" in name
            tensors[name] = kind, data + 1 if is_shifted else data
    metadata = {key: getattr(config, name) for key, name in _KEYS.items() if hasattr(config, name)}
    return metadata, tensors
