"""SmolLM2-135M-Instruct, as users would serve it."""

import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers
from engines import DTYPE, ON_GPU, SETTINGS, assert_agrees, on_two_ranks, scheme, served, serving

from nibblemm._command import main
from nibblemm.torch import from_pretrained, quantize_model

SCHEME = "w4a16-g64"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def quantized(model):
    quantize_model(model, {"lm_head": None, "*": SCHEME})
    return model.float()


@pytest.fixture(scope="module")
def dense(smol):
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=DTYPE)


@pytest.fixture(scope="module")
def model(dense):
    return quantized(dense())


@pytest.fixture(scope="module")
def tokenizer(smol):
    return transformers.AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="module")
def tokens(tokenizer):
    return tokenizer("The Nile flows north through Egypt, and then into the")["input_ids"]


@pytest.fixture(scope="module")
def saved(model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_one_rank(smol, model, tokens, log):
    with serving(smol, **scheme(SCHEME)) as llm:
        assert_agrees(llm, model, tokens)
    assert log[-1].endswith(f"120 in {SCHEME}; 1 dense")


@pytest.mark.long
@on_two_ranks
def test_two_stages_of_a_pipeline(saved, model, tokens):
    with serving(saved, pipeline_parallel_size=2) as llm:
        assert_agrees(llm, model, tokens)


@pytest.mark.long
@on_two_ranks
def test_two_ranks_of_tensors(dense, model, tokens, tmp_path):
    """Its 9 heads and 3 KV heads do not divide by two, so it gets more, of zeros."""
    narrow = dense()
    narrow.config.update({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})
    wide = transformers.AutoModelForCausalLM.from_config(narrow.config)
    for old, new in zip(narrow.parameters(), wide.parameters(), strict=True):
        new.data.zero_()[tuple(map(slice, old.shape))] = old.data
    wide.save_pretrained(tmp_path)
    with serving(tmp_path, tensor_parallel_size=2, **scheme(SCHEME)) as llm:
        assert_agrees(llm, model, tokens)


def post(url, request):
    headers = {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, json.dumps(request).encode(), headers)) as reply:
        return json.load(reply)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.long
def test_the_server_answers(smol, model, tokenizer):
    """On a GPU, with compiled code and CUDA graphs."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", smol]
    command += ["--host=127.0.0.1", f"--port={port}", "--quantization=nibblemm"]
    command += ["--additional-config.nibblemm.scheme", SCHEME, *["--enforce-eager"] * (not ON_GPU)]
    for name, value in SETTINGS.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command += [f"--{name.replace('_', '-')}={text}"] * (name != "enforce_eager")
    with subprocess.Popen(command) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.2)
            request = {"messages": QUESTION, "temperature": 0, "max_tokens": 8}
            reply = post(f"http://127.0.0.1:{port}/v1/chat/completions", request)
        finally:
            server.terminate()
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        wanted = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    answer = reply["choices"][0]["message"]["content"]
    assert answer == tokenizer.decode(wanted[0, prompt["input_ids"].shape[1] :], True)
    assert "Paris" in answer


@pytest.mark.long
@pytest.mark.parametrize("options", [["--bits=4.5"], ["--format=compressed-tensors"]])
def test_the_commands_folder_answers(smol, tokenizer, tokens, tmp_path, options):
    folder = tmp_path / "quantized"
    assert main(["quantize", smol, f"--out={folder}", "--tokens=2048", *options]) == 0
    model = from_pretrained(folder, dtype=DTYPE)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    with serving(folder) as llm:
        assert_agrees(llm, model, tokens)
        assert "Paris" in tokenizer.decode(served(llm, prompt, 10)[0][len(prompt) :])


def test_the_readmes_example_answers(smol):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example, names = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], {}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(smol)), names)
    assert "Paris" in names["answer"]
