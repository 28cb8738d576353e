"""A C program reads what Python wrote, and gets Python's bytes."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from c_files import as_in_c, read_in_c
from oracle import SCHEMES, make_weight, relative_error
from safetensors.torch import load_file, save_file
from test_gguf_types import weight_of
from tiny_models import tiny
from torch import nn

import nibblemm as nm
from nibblemm.torch import quantize_model, save_model
from nibblemm.torch._state import state_of, text_tensor, weight_from

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def every_kind():
    """Sizes of 1 tell a vector from a matrix."""
    weights = {}
    for n, k in (70, 288), (1, 32):
        for scheme in [*SCHEMES, "mxfp4", "nvfp4", "w4a16-g32-zp-s24", "fp8-s24"]:
            weights[f"{scheme}.{n}"] = make_weight(scheme, n, k)
        weights[f"perm.{n}"] = make_weight("w8a8", n, k, perm=torch.randperm(k), x_scale=0.5)
        weights[f"smooth.{n}"] = make_weight("w4a4", n, k, smoothing=torch.rand(k) / 2 + 0.5)
    weights |= {kind: weight_of(kind) for kind in ("Q5_1", "Q4_K", "Q6_K")}
    weights["one"] = make_weight("w4a16-g32-zp", 1, 1, dtype=torch.float16)
    weights["in pieces"] = make_weight("w8a16", 1100, 1000)
    stacks = {f"{name}.stack": nm.stack([w]) for name, w in weights.items()}
    for scheme in "lut2x2-g32", "nvfp4", "w3a16-zp":
        stacks[scheme] = nm.stack(make_weight(scheme, 5, 40) for _ in range(3))
    return weights | stacks


def test_every_scheme_and_member(path):
    weights = every_kind()
    nm.save(path, weights)
    assert read_in_c(path) == (as_in_c(weights), {}, {})


def test_every_scheme_and_member_in_a_state_dict(path):
    weights, state = {}, {}
    for name, w in every_kind().items():
        parameter = "down_proj" if w._format.experts else "weight"
        prefix = "" if name == "one" else f"{name}."
        weights[prefix + parameter] = w
        state |= state_of(w._format, w._packed, prefix, parameter)
    save_file(state, path)
    assert read_in_c(path) == (as_in_c(weights), {}, {})


def test_a_model_with_ties_and_other_tensors(path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)).bfloat16()
    model[1].weight, model[1].bias = model[0].weight, model[0].bias
    model.register_buffer("empty", torch.ones(3, 0, 2))
    quantize_model(model, "nf4")
    save_model(model, path)
    weights, tensors, ties = read_in_c(path)
    assert ties == {"1.weight": "0.weight", "1.bias": "0.bias"}
    first = as_in_c(nm.load(path))["0.weight"]
    assert weights == {"0.weight": first, "1.weight": first}
    stored = {
        name: (t["dtype"], t["shape"], t["data"])
        for name, t in safetensors.deserialize(path.read_bytes())
        if not name.startswith("0.weight.")
    }
    assert tensors == stored | {"1.bias": stored["0.bias"]}
    assert tensors["2.num_batches_tracked"] == ("I64", [], bytes(8))


@pytest.mark.parametrize("name", ["weights-v1", "model-v1"])
def test_a_file_of_the_first_release(name):
    path = FIXTURES / f"{name}.safetensors"
    weights, _, ties = read_in_c(path)
    wanted = as_in_c(nm.load(path))
    assert weights == wanted | {tied: wanted[first] for tied, first in ties.items()}


@pytest.mark.parametrize("name", ["state-dict-v1", "pretrained-v1/model"])
def test_a_state_dict_of_the_first_release(name):
    path = FIXTURES / f"{name}.safetensors"
    state = load_file(path)
    layers = [key.removesuffix("codes") for key in state if key.endswith("codes")]
    wanted = {f"{layer}weight": weight_from(state, layer) for layer in layers}
    assert layers
    assert read_in_c(path).weights == as_in_c(wanted)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight", "3 w8a8 5x64 float32 perm", 'version is "3"'),
        ("weight", "1 w8a8 5x64 float16 perm", "scales are F32, but its label"),
        ("weight", "1 w8a8 2x5x64 float32 perm", "hold 0 experts"),
        ("weight", "1 w8a8 5x32 float32 perm", r"a.codes.*\[5, 64\]; it must be \[5, 32\]"),
        ("weight", "1 w8a8 64 float32 perm", "not of the form"),
        ("weight", "1 w8a8 1x1x5x64 float32 perm", "not of the form"),
        ("weight", "1 w8a8 5x64 float32 perm\0", "not of the form"),
        ("weight", "1 w8a8 5x64 float32 perm sparse", '"sparse" is unknown'),
        ("weight", "1 w8a8 5x64 float32 perm zeros", "does not list zeros"),
        ("weight", "1" * 256, "too long"),
        ("perm", None, '"perm" is missing'),
        ("codes", None, '"codes" is missing'),
    ],
)
def test_a_damaged_state_dict_is_refused_as_in_python(path, name, value, message):
    w = make_weight("w8a8", 5, 64, perm=torch.randperm(64))
    state = state_of(w._format, w._packed, "a.")
    del state[f"a.{name}"]
    state |= {f"a.{name}": text_tensor(value)} if value else {}
    save_file(state, path)
    with pytest.raises((TypeError, ValueError)):
        weight_from(state, "a.")
    with pytest.raises(ValueError, match=f'{path.name}: the weight "a.weight": .*{message}'):
        read_in_c(path)


@pytest.fixture
def index(tmp_path):
    model = tiny("llama")
    quantize_model(model, "w4a16-g32")
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path, max_shard_size=100)
    return tmp_path / "model.safetensors.index.json"


def test_an_index_opens_all_its_shards(index):
    places = json.loads(index.read_text())["weight_map"]
    assert any(places[n] != places[n[:-5] + "weight"] for n in places if n.endswith("codes"))
    assert read_in_c(index) == read_in_c(index.parent / "whole" / "model.safetensors")


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({"a": "absent"}, 'the shard "absent": it cannot be read'),
        ({"a": "whole/model.safetensors"}, "must lie beside the index"),
        ({"a": "config.json"}, "it is not a safetensors file"),
        ({"a": 1}, 'the tensor "a"'),
        ({"a": "one"}, 'the shard "one" lacks the tensor "a"'),
        ({}, "its weight_map names no tensor"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, places, message):
    save_file({"b": torch.ones(1)}, tmp_path / "one")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises((ValueError, OSError), match=message):
        read_in_c(tmp_path / "index.json")


def run_example(*arguments):
    if "NIBBLEMM_BUILD" not in os.environ:
        pytest.skip("NIBBLEMM_BUILD does not name a folder in which `make` built the examples")
    command = [Path(os.environ["NIBBLEMM_BUILD"], "example_layer"), *map(str, arguments)]
    on_the_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=on_the_cpu, check=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_example_gives_the_output_of_a_layer(path, dtype):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 20, "num_hidden_layers": 1}
    heads = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, **heads, rope_theta=1e5, rms_norm_eps=1e-5, initializer_range=0.2)
    model = LlamaForCausalLM(config)
    layer = model.model.layers[0]
    for norm in layer.input_layernorm, layer.post_attention_layernorm:
        nn.init.normal_(norm.weight)
    for parameter in model.parameters():  # the rotary frequencies stay in fp32
        parameter.data = parameter.data.to(dtype)
    quantize_model(model, "w4a16-g32")
    save_model(model, path)
    ids, outputs = [3, 19, 0, 3, 7], []
    layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output[0]))
    with torch.no_grad():
        model.float()(torch.tensor([ids]))
    printed = torch.tensor(np.loadtxt(run_example(path, *ids).stdout.splitlines()))
    assert relative_error(printed, outputs[0]) < 1e-5
    assert "model.layers.0.mlp.down_proj.weight: w4a16-g32, 64x96\n" in run_example(path).stdout
    assert "pass its end" in run_example(path, 20).stderr
