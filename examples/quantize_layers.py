"""Quantizes a model's linear layers under several schemes, and prints their size, error and time.

    python examples/quantize_layers.py openai-community/gpt2
    python examples/quantize_layers.py model.safetensors --schemes w4a8 nf4-g64 --match mlp

It needs torch, and huggingface_hub for a model's name.
"""

import argparse
import functools
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

import nibblemm as nm

SCHEMES = ["w8a8", "fp8", "w4a16-g128", "nf4-g64", "w4a8", "w4a4", "w4a4-h64"]
# A checkpoint does not say what kind of layer a matrix belongs to, so its name must.
EMBEDDING = re.compile(r"embed|relative_attention_bias|(^|\.)(wte|wpe|shared)\.")
# GPT-2's Conv1D layers store [K, N].
TRANSPOSED = re.compile(r"(^|\.)h\.\d+\.\w+\.(c_attn|q_attn|c_proj|c_fc)\.")


def find_files(model: str) -> list[Path]:
    path = Path(model)
    if path.suffix == ".safetensors":
        return [path]
    if not path.is_dir():
        from huggingface_hub import snapshot_download

        path = Path(snapshot_download(model, allow_patterns="model*.safetensors"))
    return sorted(path.glob("*.safetensors"))


def linear_layers(files: list[Path], match: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each linear layer's name and its [N, K] weight."""
    for path in files:
        with safe_open(path, "pt") as file:
            names = file.keys()
            for name in names:
                is_matrix = name.endswith("weight") and len(file.get_slice(name).get_shape()) == 2
                if is_matrix and match in name and not EMBEDDING.search(name):
                    weight = file.get_tensor(name)
                    if weight.is_floating_point():
                        yield name, weight.T if TRANSPOSED.search(name) else weight


def microseconds(call: Callable[[], torch.Tensor]) -> float:
    """The time of one call, with its operands in cache. On a GPU, without Python's share."""
    calls, on_gpu = 10, call().is_cuda

    def batch() -> None:
        for _ in range(calls):
            call()

    graph = torch.cuda.CUDAGraph() if on_gpu else None
    if graph:
        with torch.cuda.graph(graph):
            batch()
    times = []
    for _ in range(5):
        if graph:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3)
        else:
            began = time.perf_counter()
            batch()
            times.append((time.perf_counter() - began) * 1e6)
    return statistics.median(times) / calls


def error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((got.float() - wanted).norm() / wanted.norm())


def report(dense: torch.Tensor, schemes: list[str], rows: int) -> None:
    # CPUs multiply fp32 fastest, and GPUs bf16.
    dtype = torch.bfloat16 if dense.is_cuda else torch.float32
    x = torch.randn(rows, dense.shape[1], dtype=dtype, device=dense.device)
    exact, baseline = x.float() @ dense.float().T, dense.to(dtype).contiguous()

    def line(name: str, nbytes: int, w: torch.Tensor, call: Callable[[], torch.Tensor]) -> None:
        print(
            f"  {name:<16}{nbytes / 1e6:>8.2f}{8 * nbytes / dense.numel():>7.2f}"
            f"{error(w, dense.float()):>10.2%}{error(call(), exact):>10.2%}"
            f"{microseconds(call):>10.1f}"
        )

    print(f"  {'scheme':<16}{'MB':>8}{'bits':>7}{'W error':>10}{'Y error':>10}{'us':>10}")
    line(str(dtype).removeprefix("torch."), baseline.nbytes, baseline, lambda: x @ baseline.T)
    for scheme in schemes:
        try:
            w = nm.quantize(dense, scheme)
        except ValueError as refusal:
            print(f"  {scheme:<16}{refusal}")
        else:
            line(scheme, w.nbytes, w.dequantize(), functools.partial(nm.linear, x, w))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a safetensors file, a folder of them, or a model's name")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--match", default="", help="only layers whose name holds this text")
    parser.add_argument("--layers", type=int, default=4, help="how many layers; 0 for all")
    parser.add_argument("--rows", type=int, default=1, help="rows of random X")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.layers < 0 or args.rows < 1:
        parser.error("--layers must not be negative, and --rows must be positive")
    torch.manual_seed(0)
    found = False
    try:
        layers = linear_layers(find_files(args.model), args.match)
        for name, dense in itertools.islice(layers, args.layers or None):
            found = True
            print(f"{name}: N={dense.shape[0]}, K={dense.shape[1]}, M={args.rows}, {args.device}")
            report(dense.to(args.device), args.schemes, args.rows)
    except (OSError, ValueError, SafetensorError) as problem:
        parser.exit(1, f"{args.model}: {problem}\n")
    if not found:
        parser.exit(1, f"{args.model}: found no linear layer\n")


if __name__ == "__main__":
    main()
