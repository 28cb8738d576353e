"""Starting vLLM, and comparing it with transformers."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DTYPE = torch.float16 if ON_GPU else torch.float32
TOKENS = [1, 17, 5, 99, 23, 150, 42, 7, 64, 3, 180, 11]

on_a_gpu = pytest.mark.skipif(not ON_GPU, reason="no GPU")
on_two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="only one GPU")

SETTINGS = {"max_model_len": 128, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 27}
SETTINGS |= {"gpu_memory_utilization": 0.03, "kernel_config": {"enable_jit_warmup": False}}
SETTINGS |= {"dtype": str(DTYPE).removeprefix("torch."), "enforce_eager": True}
if not ON_GPU:
    SETTINGS |= {"worker_cls": "cpu_worker.Worker", "compilation_config": {"custom_ops": ["none"]}}
COMPILED = {"enforce_eager": False}
if ON_GPU:
    COMPILED |= {"compilation_config": {"cudagraph_capture_sizes": [1, 4]}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def scheme(name, **options):
    return {"additional_config": {"nibblemm": {"scheme": name, **options}}}


@contextmanager
def serving(folder, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    options = SETTINGS | {"quantization": "nibblemm", "skip_tokenizer_init": True} | options
    try:
        llm = LLM(str(folder), **options)
    except Exception:
        cleanup_dist_env_and_memory()
        raise
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def served(llm, tokens=TOKENS, new=3, beside=(), **options):
    """The tokens with `new` more, and the log-probability of each after the first."""
    from vllm import SamplingParams

    wanted = SamplingParams(
        temperature=0, max_tokens=new, ignore_eos=True, prompt_logprobs=0, logprobs=0
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in (*beside, tokens)]
    result = llm.generate(prompts, wanted, use_tqdm=False, **options)[-1]
    tokens = [*tokens, *result.outputs[0].token_ids]
    steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return tokens, torch.tensor([s[t].logprob for s, t in zip(steps, tokens[1:], strict=True)])


@torch.no_grad()
def log_probabilities(model, tokens):
    logits = model(torch.tensor([tokens])).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(logits)), tokens[1:]]


def assert_agrees(llm, model, tokens=TOKENS, rounds_x=False, **options):
    """Where X is rounded, a difference in its last bit can change a code."""
    tokens, found = served(llm, tokens, **options)
    tolerance = (0.25 if rounds_x else 0.05) if ON_GPU else (0.05 if rounds_x else 1e-3)
    torch.testing.assert_close(found, log_probabilities(model, tokens), rtol=0, atol=tolerance)


def compiled_kernels():
    files = Path(os.environ["NIBBLEMM_CACHE_DIR"]).rglob("*")
    return {file: file.stat().st_ino for file in files if file.is_file()}


def assert_no_request_compiles(folder, **options):
    at_first = compiled_kernels()
    with serving(folder, **options) as llm:
        loaded = compiled_kernels()
        for length in (2, 5, 9, 20, 40, 70, 100, 120):
            served(llm, (TOKENS * 10)[:length])
    assert len(loaded) > len(at_first)
    assert compiled_kernels() == loaded


def layer_of(llm, name):
    return llm.apply_model(lambda model: model.get_submodule(name))[0]
