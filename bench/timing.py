"""What the benchmarks share: the choice of device, and the clock."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    return parser


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def use_device(device: torch.device) -> None:
    """Leaves the default stream, which a graph cannot capture."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.cuda.set_stream(torch.cuda.Stream())


def start_on(device: torch.device) -> None:
    use_device(device)
    print(f"{device_name(device)}, torch {torch.__version__}", flush=True)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def microseconds_on_host(work: Callable[[], Any], device: torch.device, repeats: int = 7) -> float:
    """The median time from calling `work` until the device has done it."""
    times = []
    for _ in range(repeats):
        wait_for(device)
        start = time.perf_counter()
        work()
        wait_for(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def microseconds(work: Callable[[], Any], device: torch.device, repeats: int = 7) -> float:
    """The median time of `work`, which has run before. On a GPU it is one CUDA graph."""
    if device.type != "cuda":
        return microseconds_on_host(work, device, repeats)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        work()
    finally:
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:  # the first replay warms up, and lets the host run ahead
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(repeats)) * 1e3


def busy_microseconds(work: Callable[[], Any]) -> float:
    """The time in which the GPU runs any kernel or copy of `work`."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    # `trace.events()` would take seconds over so many.
    events = trace.profiler.kineto_results.events()  # type: ignore[union-attr]
    spans = [(e.start_ns(), e.end_ns()) for e in events if e.device_type().name == "CUDA"]
    busy = reached = 0
    for start, end in sorted(spans):
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / 1e3
