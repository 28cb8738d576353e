"""A Llama-3-8B or Qwen3-30B-A3B shape inside vLLM, on nibblemm and on vLLM's own kernels.

Each engine loads the same compressed-tensors checkpoint of random weights, compiles it and captures
CUDA graphs. They start side by side, and then take turns at the GPU. A decoding step is the
difference between a long and a short generation, over the tokens between them. A last, shorter
turn under the profiler gives the time in which kernels run. Where a step takes much longer than
that, the host limits it.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from timing import busy_microseconds, microseconds_on_host

# Without these, vLLM reports its use and probes an outside address.
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}

MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
}
HEADS, HEAD_WIDTH, GROUP = 32, 128, 128
SPREAD = 0.02
BATCHES, PROMPT, PREFILL = (1, 16, 64), 32, 4096
SHORT, LONG, PROFILED = 16, 144, 40  # new tokens
ENGINES: dict[str, dict[str, Any]] = {
    "default": {},
    "marlin": {"kernel_config": {"linear_backend": "marlin"}},
    "humming": {"kernel_config": {"linear_backend": "humming"}},
    "nibblemm": {"quantization": "nibblemm"},
    "nibblemm, int8 X": {
        "quantization": "nibblemm",
        "additional_config": {"nibblemm": {"quantize_x": "int8"}},
    },
}
RIVALS = {"w4a16": ["default", "marlin", "humming"], "w8a8": ["default"], "fp8": ["default"]}


def quantization_config(scheme: str) -> dict[str, Any]:
    kind = "float" if scheme == "fp8" else "int"
    weights = {"type": kind, "num_bits": 8, "symmetric": True, "strategy": "channel"}
    group = {
        "weights": weights,
        "input_activations": weights | {"strategy": "token", "dynamic": True},
    }
    if scheme == "w4a16":
        group = {"weights": weights | {"num_bits": 4, "strategy": "group", "group_size": GROUP}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if scheme == "w4a16" else f"{kind}-quantized",
        "config_groups": {"all": group | {"targets": ["Linear"]}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


def random_layer(scheme: str, n: int, k: int) -> dict[str, torch.Tensor]:
    """Normal codes, as a real model's are: the card's power, and so its clock, depends on them."""
    spread = {"w4a16": 2.7, "w8a8": 32, "fp8": 112}[scheme]
    values = torch.randn(n, k) * spread
    scales = torch.full((n, k // GROUP if scheme == "w4a16" else 1), SPREAD / spread).bfloat16()
    if scheme == "fp8":
        return {"weight": values.clamp(-448, 448).to(torch.float8_e4m3fn), "weight_scale": scales}
    if scheme == "w8a8":
        return {"weight": values.round().clamp(-127, 127).char(), "weight_scale": scales}
    codes = (values.round().clamp(-8, 7) + 8).byte()
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor([n, k])}


def layer_shapes(model: dict[str, Any]) -> dict[str, tuple[int, int]]:
    hidden, kv_width = model["hidden_size"], model["num_key_value_heads"] * HEAD_WIDTH
    shapes = {f"self_attn.{name}_proj": (kv_width, hidden) for name in "kv"}
    shapes["self_attn.q_proj"] = HEADS * HEAD_WIDTH, hidden
    shapes["self_attn.o_proj"] = hidden, HEADS * HEAD_WIDTH
    width = model.get("moe_intermediate_size") or model["intermediate_size"]
    for mlp in [f"mlp.experts.{e}" for e in range(model.get("num_experts", 0))] or ["mlp"]:
        shapes |= {f"{mlp}.{name}_proj": (width, hidden) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = hidden, width
    return shapes


def write_checkpoint(folder: Path, model: dict[str, Any], scheme: str, layers: int) -> None:
    hidden = model["hidden_size"]
    ones = torch.ones(hidden).bfloat16()
    block = {f"{name}_layernorm.weight": ones.clone() for name in ("input", "post_attention")}
    for name, shape in layer_shapes(model).items():
        block |= {f"{name}.{member}": t for member, t in random_layer(scheme, *shape).items()}
    if experts := model.get("num_experts"):
        block["mlp.gate.weight"] = (torch.randn(experts, hidden) * SPREAD).bfloat16()
        block |= {f"self_attn.{name}_norm.weight": ones[:HEAD_WIDTH].clone() for name in "qk"}
    table = (torch.randn(model["vocab_size"] // 16, hidden) * SPREAD).bfloat16().repeat(16, 1)
    files = [{f"model.layers.{i}.{key}": t for key, t in block.items()} for i in range(layers)]
    files += [{"model.embed_tokens.weight": table, "model.norm.weight": ones}]
    files += [{"lm_head.weight": table}]
    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(save_file, files, (folder / f"{i}.safetensors" for i in range(len(files)))))
    sizes = {"num_attention_heads": HEADS, "head_dim": HEAD_WIDTH, "num_hidden_layers": layers}
    sizes |= {"max_position_embeddings": 2 * PREFILL}
    settings = (
        model | sizes | {"dtype": "bfloat16", "quantization_config": quantization_config(scheme)}
    )
    (folder / "config.json").write_text(json.dumps(settings))


def step_times(llm: Any, clock: Callable[[Callable[[], Any]], float], long: int) -> list[float]:
    """Milliseconds for each of BATCHES, and then for a prefill."""
    from vllm import SamplingParams

    def generate(batch: int, prompt: int, new: int) -> float:
        ids = torch.randint(llm.model_config.get_vocab_size(), (batch, prompt)).tolist()
        prompts = [{"prompt_token_ids": each} for each in ids]
        wanted = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        return clock(lambda: llm.generate(prompts, wanted, use_tqdm=False)) / 1e3

    times = [
        (generate(batch, PROMPT, long) - generate(batch, PROMPT, SHORT)) / (long - SHORT)
        for batch in BATCHES
    ]
    return [*times, statistics.median(generate(1, PREFILL, 1) for _ in range(3))]


def run_engine(folder: Path, options: dict[str, Any], pipe: Connection) -> None:
    """Sends the bytes of its weights when it is ready, and then times by each clock it is sent."""
    from vllm import LLM

    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=PREFILL + 1,
        max_num_batched_tokens=PREFILL,
        max_num_seqs=max(BATCHES),
        kv_cache_memory_bytes=2 << 30,
        gpu_memory_utilization=0.15,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        **options,
    )
    pipe.send(llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0])
    wall = partial(microseconds_on_host, device=torch.device("cuda"), repeats=1)
    while clock := pipe.recv():
        if clock == "busy":
            pipe.send(step_times(llm, busy_microseconds, PROFILED))
        else:
            pipe.send(step_times(llm, wall, LONG))


def start_engine(folder: Path, options: dict[str, Any]) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=run_engine, args=(folder, options, theirs), daemon=True).start()
    theirs.close()
    return ours


def take_turn(pipe: Connection, clock: str) -> list[float]:
    pipe.send(clock)
    return pipe.recv()


def median_times(pipes: dict[Any, Connection], rounds: int) -> dict[Any, list[float]]:
    """The first round only warms up."""
    rows: dict[Any, list[list[float]]] = {key: [] for key in pipes}
    for _ in range(rounds + 1):
        for key, pipe in pipes.items():
            rows[key].append(take_turn(pipe, "wall"))
    return {
        key: [*map(statistics.median, zip(*found[1:], strict=True))] for key, found in rows.items()
    }


def report(title: str, times: dict[Any, list[float]], sizes: dict[Any, int]) -> None:
    def line(label: str, cells: list[float], size: str = "") -> None:
        print(f"{label:<34}" + "".join(f"{cell:>9.2f}" for cell in cells) + f"{size:>12}")

    heads = [*(f"batch {batch}" for batch in BATCHES), "prefill"]
    print(f"{title:<34}" + "".join(f"{head:>9}" for head in heads) + f"{'weights, GB':>12}")
    for key, row in times.items():
        line(" ".join(key), row, f"{sizes[key] / 1e9:.3f}")
        scheme, engine = key
        rivals = [times[scheme, rival] for rival in RIVALS[scheme] if (scheme, rival) in times]
        if engine.startswith("nibblemm") and (scheme, "default") in times:
            fastest = [min(column) for column in zip(*rivals, strict=True)]
            for name, theirs in (("default", rivals[0]), ("fastest", fastest))[: len(rivals)]:
                line(
                    f"  speed-up over the {name}", [a / b for a, b in zip(theirs, row, strict=True)]
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--schemes", nargs="+", choices=RIVALS, default=["w4a16"])
    parser.add_argument("--layers", type=int, help="by default, as many as the model has")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = MODELS[args.model]
    layers = args.layers or model["num_hidden_layers"]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as root:
        pipes, sizes = {}, {}
        for scheme in args.schemes:
            write_checkpoint(folder := Path(root, scheme), model, scheme, layers)
            rivals = ["default"] if "num_experts" in model else RIVALS[scheme]
            ours = ["nibblemm", "nibblemm, int8 X"] if scheme == "w4a16" else ["nibblemm"]
            for engine in (*rivals, *ours):
                pipes[scheme, engine] = start_engine(folder, ENGINES[engine])
        for key, pipe in list(pipes.items()):
            try:
                sizes[key] = pipe.recv()
            except EOFError:
                print(f"{' '.join(key)} did not start", flush=True)
                del pipes[key]
        times = median_times(pipes, args.rounds)
        busy = {key: take_turn(pipe, "busy") for key, pipe in pipes.items()}
        for pipe in pipes.values():
            pipe.send(None)
    print(
        f"{args.model}, {layers} layers, {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    report("ms a step", times, sizes)
    report("ms in which kernels run", busy, sizes)


if __name__ == "__main__":
    main()
