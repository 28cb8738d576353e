"""Small models with random codes, in other tools' layouts."""

import json

import torch
import transformers
from safetensors.torch import save_file

import nibblemm as nm
from nibblemm.compat.flute import prepare_data_transposed

SPREAD = 0.06
"""Of the weights. It is large, so that a misplaced row changes the logits."""


def llama(kind=transformers.LlamaForCausalLM, **options):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 200}
    settings = sizes | {"initializer_range": SPREAD, "tie_word_embeddings": False} | options
    model = kind(kind.config_class(**settings, pad_token_id=0, eos_token_id=2)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.3)
    return model


def words(*shape):
    return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32)


def scales(largest_code, *shape):
    return ((torch.rand(shape) + 0.5) * SPREAD / largest_code).half()


def e4m3(*shape):
    return (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)


def gptq(bits, act_order=False):
    def tensors(n, k):
        g_idx = torch.arange(k, dtype=torch.int32) // 64
        return {
            "qweight": words(k * bits // 32, n),
            "qzeros": words(k // 64, n * bits // 32),
            "scales": scales(1 << bits - 1, k // 64, n),
            "g_idx": g_idx[torch.randperm(k)] if act_order else g_idx,
        }

    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False}
    return tensors, config | {"bits": bits, "group_size": 64, "desc_act": act_order}


def awq():
    def tensors(n, k):
        zeros = words(k // 128, n // 8)
        return {"qweight": words(k, n // 8), "qzeros": zeros, "scales": scales(8, k // 128, n)}

    return tensors, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}


def compressed(layout, weights, inputs=None, targets=("Linear",)):
    group = {"targets": list(targets), "format": layout, "input_activations": inputs}
    group["weights"] = {"symmetric": True, **weights}
    config = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return config | {"config_groups": {layout: group}}


def compressed_w4a16(**options):
    def tensors(n, k):
        return {
            "weight_packed": words(n, k // 8),
            "weight_scale": scales(4, n, k // 128),
            "weight_shape": torch.tensor([n, k]),
        }

    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    return tensors, compressed("pack-quantized", weights, **options)


def compressed_8_bits(kind, symmetric_inputs=True, **options):
    def tensors(n, k):
        codes = e4m3(n, k) if kind == "float" else torch.randint(-128, 128, (n, k)).char()
        return {"weight": codes, "weight_scale": scales(100, n, 1).float()}

    both = {"type": kind, "num_bits": 8}
    inputs = both | {"strategy": "token", "dynamic": True, "symmetric": symmetric_inputs}
    weights = both | {"strategy": "channel"}
    return tensors, compressed(f"{kind}-quantized", weights, inputs, **options)


def fp4(scheme, *shape):
    """The codes in pairs, the scales and nvfp4's factor, for a matrix or a stack."""
    *rows, k = shape
    pairs = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    if scheme == "mxfp4":
        return pairs, torch.randint(120, 123, (*rows, k // 32), dtype=torch.uint8), None
    groups = (torch.rand(*rows, k // 16) * 200 + 100).to(torch.float8_e4m3fn)
    return pairs, groups, scales(600).float()


def compressed_fp4(scheme):
    def tensors(n, k):
        pairs, groups, factor = fp4(scheme, n, k)
        members = {"weight_packed": pairs, "weight_scale": groups}
        if factor is None:
            return members
        return members | {
            "weight_global_scale": 1 / factor[None],
            "input_global_scale": torch.ones(1),
        }

    strategy, group = ("group", 32) if scheme == "mxfp4" else ("tensor_group", 16)
    weights = {"type": "float", "num_bits": 4, "strategy": strategy, "group_size": group}
    inputs = weights | {"dynamic": True if scheme == "mxfp4" else "local"}
    return tensors, compressed(f"{scheme}-pack-quantized", weights, inputs)


def modelopt():
    def tensors(*shape):
        names = "weight", "weight_scale", "weight_scale_2", "input_scale"
        return dict(zip(names, (*fp4("nvfp4", *shape), torch.rand(())), strict=True))

    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def fp8_blocks():
    def tensors(n, k):
        blocks = scales(100, -(-n // 128), k // 128)
        return {"weight": e4m3(n, k), "weight_scale_inv": blocks.float()}

    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return tensors, config | {"weight_block_size": [128, 128]}


def fp8_static():
    def tensors(*shape):
        x_scale = torch.rand(()) / 20 + 0.05
        return {"weight": e4m3(*shape), "weight_scale": scales(100).float(), "input_scale": x_scale}

    return tensors, {"quant_method": "fp8", "activation_scheme": "static"}


def modelopt_fp8():
    config = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}
    return fp8_static()[0], config


def auto_round(packing):
    def tensors(n, k):
        return {member: t for member, t in gptq(4)[0](n, k).items() if member != "g_idx"}

    config = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "sym": False}
    if packing.endswith("awq"):
        return awq()[0], config | {"group_size": 128}
    return tensors, config | {"group_size": 32, "extra_config": {".*_proj": {"group_size": 64}}}


def llm_int8():
    def tensors(n, k):
        codes, order = torch.randint(-127, 128, (n, k)).char(), torch.tensor(0).byte()
        return {"weight": codes, "SCB": scales(1, n).float(), "weight_format": order}

    return tensors, {"quant_method": "bitsandbytes", "load_in_8bit": True}


def bitsandbytes():
    def tensors(n, k):
        state = json.dumps({"shape": [n, k], "blocksize": 64}).encode()
        return {
            "weight": torch.randint(256, (n * k // 2, 1), dtype=torch.uint8),
            "weight.absmax": scales(0.5, n * k // 64).float(),
            "weight.quant_map": nm.quantize(torch.ones(1, 1), "nf4").table(),
            "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
        }

    return tensors, {"quant_method": "bitsandbytes", "load_in_4bit": True}


def higgs():
    grid, templates = torch.randn(256, 2).half(), {}

    def tensors(n, k):
        indices = torch.randint(256, (n, k // 2), dtype=torch.uint8)
        weight, stored, tables, pairs, metadata = prepare_data_transposed(
            indices, scales(1, n, k // 64), grid, 4, 64, 2, torch.float16, torch.device("cpu")
        )
        for name in linear_layers(llama()):
            templates[name] = metadata.to_dict()
        pairs = pairs.view(torch.float16)
        return {"weight": weight, "scales": stored, "tables": tables, "tables2": pairs}

    config = {"quant_method": "higgs", "bits": 4, "group_size": 64, "hadamard_size": 128}
    return tensors, config | {"tune_metadata": templates}


def linear_layers(model):
    layers = model.model.named_modules(prefix="model")
    return {name: m.weight.shape for name, m in layers if isinstance(m, torch.nn.Linear)}


def write(folder, layout, model=None, change=lambda state: None):
    """Deals the tensors out to two files, so that no layer lies in one."""
    (tensors, config), model = layout, model or llama()
    state = dict(model.state_dict())
    for name, shape in linear_layers(model).items():
        del state[f"{name}.weight"]
        state |= {f"{name}.{member}": t.contiguous() for member, t in tensors(*shape).items()}
    change(state)
    write_state(folder, model, state, config)


def write_state(folder, model, state, config):
    files = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(state)}
    for file in set(files.values()):
        save_file({key: state[key].clone() for key in state if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    settings = {"architectures": [type(model).__name__], "quantization_config": config}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | settings))
