"""What the benchmarks share: the choice of device, and the clock."""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    return parser


def start_on(device: torch.device) -> None:
    """Names the hardware, and leaves the default stream, which a graph cannot capture."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.cuda.set_stream(torch.cuda.Stream())
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}", flush=True)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def compile_together(calls: list[Callable[[], Any]], device: torch.device) -> None:
    """Makes each call once, on many threads, so that their kernels compile side by side."""
    wait_for(device)
    with ThreadPoolExecutor() as pool:
        for _ in pool.map(lambda call: call() is None, calls):
            pass
    wait_for(device)


def microseconds(work: Callable[[], Any], device: torch.device, repeats: int = 7) -> float:
    """The median time of `work`, which has run before. On a GPU it is one CUDA graph."""
    if device.type != "cuda":
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    work()
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:  # the first replay warms up, and lets the host run ahead
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(repeats)) * 1e3
