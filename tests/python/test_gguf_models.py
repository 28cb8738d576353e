"""GGUF files as models of transformers', each against its dense twin."""

import numpy as np
import pytest
import torch
from gguf_files import decoded, exported, random_blocks, stored, write
from oracle import relative_error
from tiny_models import mixture

import nibblemm as nm
from nibblemm.checkpoints._gguf_types import SCHEMES
from nibblemm.torch import from_pretrained

transformers = pytest.importorskip("transformers")

IDS = torch.arange(3, 23)[None]
EXPERTS = {"expert_count": 4, "expert_used_count": 2}
WIDTH = {"expert_feed_forward_length": 32}
WINDOW = {"attention.sliding_window": 5}
CONTEXT = "original_max_position_embeddings"
BASE = {"rope.freq_base": 500.0}
YARN = BASE | {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
YARN |= {"rope.scaling.original_context_length": 512}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 5}


def rope(kind="default", **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


def llama3(high=4.0, context=8192):
    band = {"low_freq_factor": 1.0, "high_freq_factor": high, CONTEXT: context}
    return rope("llama3", factor=8.0, rope_theta=5e5, **band) | {"max_position_embeddings": 2**15}


@torch.no_grad()
def make(kind="llama", architecture="llama", **options):
    """A twin, its metadata and its tensors. Attention and the norms bear on its logits."""
    twin = mixture(kind, **{"num_key_value_heads": 1, "rms_norm_eps": 1e-3} | options)
    for parameter in twin.parameters():
        parameter += torch.randn_like(parameter) / 8
    return twin, *exported(twin, architecture)


def quantized(model):
    return {name: w for name, w in model.named_parameters() if isinstance(w, nm.Weight)}


def assert_twins(model, twin):
    assert type(model) is type(twin)
    assert all(torch.equal(w, twin.get_parameter(name)) for name, w in quantized(model).items())
    assert relative_error(model(IDS)[0], twin(IDS)[0]) < 1e-5


@pytest.mark.parametrize(
    ("kind", "architecture", "options", "settings", "count"),
    [
        ("llama", "llama", {"attention_bias": True, "mlp_bias": True}, {}, 8),
        ("mixtral", "llama", rope(), BASE | EXPERTS, 7),
        ("qwen2", "qwen2", rope("yarn", factor=4.0, **{CONTEXT: 512}), YARN, 8),
        ("qwen3", "qwen3", {"head_dim": 64, "tie_word_embeddings": True}, {}, 7),
        ("qwen3_moe", "qwen3moe", {"norm_topk_prob": True}, EXPERTS | WIDTH, 7),
        (
            *("qwen2_moe", "qwen2moe", {"num_experts": 4, "shared_expert_intermediate_size": 96}),
            *(EXPERTS | WIDTH | {"expert_shared_feed_forward_length": 96}, 10),
        ),
        (
            *("gpt_oss", "gpt-oss"),
            rope("yarn", factor=4.0, truncate=False, **{CONTEXT: 512})
            | {"sliding_window": 5, "swiglu_limit": 7.0},
            *(EXPERTS | WIDTH | WINDOW | YARN, 7),
        ),
        (
            *("gemma2", "gemma2"),
            GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
            *(WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, 7),
        ),
        (
            "gemma3_text",
            "gemma3",
            GEMMA | {"num_hidden_layers": 6},
            WINDOW | {"rope.freq_base": 1e6},
            42,
        ),
        ("phi3", "phi3", rope(partial_rotary_factor=0.5), BASE | {"rope.dimension_count": 16}, 5),
    ],
)
def test_a_file_gives_its_twins_logits(kind, architecture, options, settings, count, tmp_path):
    twin, metadata, tensors = make(kind, architecture, **options)
    model = from_pretrained(write(tmp_path / "m.gguf", architecture, metadata | settings, tensors))
    assert len(quantized(model)) == count
    assert_twins(model, twin)
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(from_pretrained(tmp_path / "ours")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(("options", "kind"), [(llama3(), "llama3"), (llama3(8.0, 64), "longrope")])
def test_factors_of_the_frequencies(options, kind, tmp_path):
    twin, metadata, tensors = make(**options)
    plain = 5e5 ** -torch.linspace(0, 15 / 16, 16)
    tensors["rope_freqs.weight"] = stored(plain / twin.model.rotary_emb.inv_freq)
    path = write(tmp_path / "m.gguf", "llama", metadata | {"rope.freq_base": 5e5}, tensors)
    assert_twins(model := from_pretrained(path), twin)
    assert model.config.rope_parameters["rope_type"] == kind
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, twin.model.rotary_emb.inv_freq)


@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_a_text_encoder(kind, tmp_path):
    sizes = {"d_model": 64, "d_ff": 96, "d_kv": 32, "num_heads": 2, "num_layers": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, feed_forward_proj="gated-gelu", **sizes
    )
    twin = transformers.AutoModelForTextEncoding.from_config(config).eval()
    metadata, tensors = exported(twin, "t5encoder")
    metadata |= {"context_length": 512, "feed_forward_length": 96, "attention.key_length": 32}
    metadata |= {"attention.layer_norm_epsilon": 1e-6, "attention.relative_buckets_count": 32}
    path = write(tmp_path / "m.gguf", "t5encoder", metadata, tensors)
    assert_twins(model := from_pretrained(path), twin)
    assert len(quantized(model)) == 14
    layer = from_pretrained(path, dtype=torch.float16).encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi_0.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)


def qwen35(width=64):
    """With no inverse of transformers' conversions, the tensors are not those of the model."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    heads |= {"linear_key_head_dim": 32, "linear_value_head_dim": width // 4}
    _, metadata, tensors = make("qwen3_5_text", "qwen35", num_hidden_layers=4, **heads)
    tensors |= {n: ("F32", -np.abs(t[1])) for n, t in tensors.items() if n.endswith("ssm_a")}
    metadata |= {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2}
    metadata |= {"ssm.time_step_rank": 4, "ssm.inner_size": width, "full_attention_interval": 4}
    metadata |= BASE | {"rope.dimension_sections": [2, 1, 1, 0], "rope.dimension_count": 8}
    return metadata | {"tokenizer.ggml.tokens": [*map(str, range(50))]}, tensors


def test_an_architecture_that_transformers_converts(tmp_path):
    metadata, tensors = qwen35()
    # transformers 5.17, which makes the twin, decodes no Q4_0.
    exact = {name: stored(decoded(*tensor), "F32") for name, tensor in tensors.items()}
    write(tmp_path / "m.gguf", "qwen35", metadata, exact)
    options = {"gguf_file": "m.gguf", "dtype": torch.float32}
    twin = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.GgufConfig(dequantize=True), **options
    )
    write(tmp_path / "q.gguf", "qwen35", metadata, tensors)
    assert_twins(model := from_pretrained(tmp_path, **options | {"gguf_file": "q.gguf"}), twin)
    assert model.model.layers[0].linear_attn.out_proj.weight.perm() is not None
    with pytest.raises(ValueError, match=r"blk\.0\..*: it has more rows than the metadata says"):
        from_pretrained(
            write(tmp_path / "m.gguf", "qwen35", metadata | {"ssm.state_size": 8}, tensors)
        )


@pytest.mark.parametrize("kind", SCHEMES)
def test_every_type_keeps_its_values_where_rows_or_columns_move(kind, tmp_path):
    _, metadata, tensors = make("mixtral", hidden_size=256)
    q, experts = random_blocks(kind, 64, 256), random_blocks(kind, 4, 64, 256)
    tensors["blk.0.attn_q.weight"] = q
    for part, rows in (("gate", slice(32)), ("up", slice(32, 64))):
        tensors[f"blk.0.ffn_{part}_exps.weight"] = kind, experts[1][:, rows].copy()
    model = from_pretrained(write(tmp_path / "m.gguf", "llama", metadata | EXPERTS, tensors))
    weights = {name.rpartition("0.")[2]: w for name, w in quantized(model).items()}
    halves = decoded(*q).view(2, 16, 2, 256).transpose(1, 2)
    assert torch.equal(weights["self_attn.q_proj.weight"], halves.reshape(64, 256))
    assert torch.equal(weights["mlp.experts.gate_up_proj"], decoded(*experts))

    metadata, tensors = qwen35(256)
    out = tensors["blk.0.ssm_out.weight"] = random_blocks(kind, 64, 256)
    model = from_pretrained(write(tmp_path / "m.gguf", "qwen35", metadata, tensors))
    by_head = decoded(*out).view(64, 2, 2, 64).transpose(1, 2)
    assert torch.equal(model.model.layers[0].linear_attn.out_proj.weight, by_head.reshape(64, 256))


def test_a_split_file_with_options(device, tmp_path):
    twin, metadata, tensors = make()
    metadata["tokenizer.ggml.eos_token_id"] = 7
    write(tmp_path / "m.gguf", "llama", metadata, tensors, split_max_tensors=5)
    options = {"gguf_file": "m-00001-of-00003.gguf", "device": device, "dtype": torch.bfloat16}
    model = from_pretrained(tmp_path, attn_implementation="eager", use_cache=False, **options)
    logits = model(IDS.to(device)).logits
    assert (logits.dtype, logits.device) == (torch.bfloat16, device)
    assert relative_error(logits, twin(IDS).logits) < 3e-2
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.generation_config.eos_token_id == 7
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(IDS.to(device)).logits, logits)
    with pytest.warns(UserWarning, match=r"no use for 1 of the tensors, such as output\.weight"):
        bare = from_pretrained(tmp_path / options["gguf_file"], model_class=transformers.AutoModel)
    assert_twins(bare, twin.model)


def test_a_subfolder_the_end_of_a_turn_and_another_familys_class(tmp_path):
    _, metadata, tensors = make()
    metadata |= {"tokenizer.ggml.eos_token_id": 1, "tokenizer.ggml.eot_token_id": 7}
    (tmp_path / "q4").mkdir()
    path = write(tmp_path / "q4" / "m.gguf", "llama", metadata, tensors)
    model = from_pretrained(tmp_path, subfolder="q4", gguf_file="m.gguf")
    assert model.generation_config.eos_token_id == [1, 7]
    with pytest.raises(ValueError, match="the type 'llama', which GemmaForCausalLM is not"):
        from_pretrained(path, model_class=transformers.GemmaForCausalLM)


Q, UP = "blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight"


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"attention.head_count": None}, {}, r"the metadata lacks llama\.attention\.head_count"),
        ({"attention.head_count": [2, 2]}, {}, "head_count is .* a positive number"),
        ({"block_count": 10**9}, {}, "block_count is 1000000000"),
        ({"tokenizer.ggml.padding_token_id": 99}, {}, "transformers makes no model of its"),
        ({"block_count": 2}, {}, "the tensor blk.1.attn_q.weight is missing"),
        ({"embedding_scale": 12.0}, {}, "llama.embedding_scale is 12.0, and that setting is not"),
        ({"rope.dimension_count": 16}, {}, "rope.dimension_count is 16, but a head has 32"),
        ({"rope.scaling.type": "ntk"}, {}, "rope.scaling.type is 'ntk'"),
        ({}, {"rope_freqs.weight": stored(torch.ones(8))}, r"rope_freqs.weight: it is F32 \[8\]"),
        ({}, {UP: None}, f"the tensor {UP} is missing"),
        ({}, {"blk.0.attn_q_norm.weight": stored(torch.ones(32))}, "q_norm.weight: .* no place"),
        ({}, {Q: random_blocks("Q4_0", 32, 64)}, rf"{Q}: it is \[32, 64\], but the model needs"),
        ({}, {Q: random_blocks("Q4_0", 48, 64)}, f"{Q}: it has 48 rows, but a head has 32"),
        ({}, {Q: random_blocks("Q8_1", 64, 64)}, f"{Q}: its type is Q8_1"),
        ({}, {UP: random_blocks("Q8_0", 4, 32, 64)}, rf"joins .*\(Q4_0.* and {UP} \(Q8_0"),
        ({}, {UP: stored(torch.ones(4, 32, 64), "F16")}, f"{UP}: the model joins them"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(settings, changes, message, tmp_path):
    _, metadata, tensors = make("mixtral")
    parts = metadata | EXPERTS | settings, tensors | changes
    present = ({key: value for key, value in part.items() if value} for part in parts)
    with pytest.raises(ValueError, match=message):
        from_pretrained(write(tmp_path / "m.gguf", "llama", *present))


def test_another_architecture_or_no_file_is_refused(tmp_path):
    path = write(tmp_path / "m.gguf", "granite", *make()[1:])
    with pytest.raises(ValueError, match="its architecture is 'granite'; supported: llama, "):
        from_pretrained(path)
    with pytest.raises(FileNotFoundError, match=r"other\.gguf is not a file"):
        from_pretrained(tmp_path, gguf_file="other.gguf")
