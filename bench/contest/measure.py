"""What a worker process does: check and time one library's cases, and send back a row for each."""

import copy
import importlib
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch
from timing import microseconds, use_device

from contest.problem import SCHEMES, Layer, Product, Unsupported
from contest.results import Row

ROTATION_BYTES = 110_000_000  # over twice an H100's L2 cache
MOST_COPIES = {"cuda": 4096, "cpu": 64}
FEWEST_SHORT_CALLS = 40  # so that a graph's own launch does not count
SHORT_CALL_OPERATIONS = 10**11
TOLERANCE = 2**-7
SHORT_SUM_TOLERANCE = 2**-5  # for sums kept in fewer bits than float32 has


def duplicate(weight: Any) -> Any:
    """Small layers need thousands of copies, and `clone` is much quicker than `deepcopy`."""
    if isinstance(weight, tuple):
        return tuple(map(duplicate, weight))
    return weight.clone() if isinstance(weight, torch.Tensor) else copy.deepcopy(weight)


class Contender:
    """One library on one layer."""

    def __init__(self, case: Row, device: torch.device) -> None:
        adapter = importlib.import_module(f"contest.with_{case.library}")
        self.layer = Layer(SCHEMES[case.scheme], case.N, case.K, device)
        self.product: Product = adapter.product(self.layer)
        self.copies = [self.product.weight]
        has_short_sum = self.layer.scheme.fast_accumulation or self.product.has_short_sum
        self.tolerance = SHORT_SUM_TOLERANCE if has_short_sum else TOLERANCE

    def run(self, case: Row, timed: bool) -> Row:
        x, x_values = self.layer.activations(case.M)
        call = self.product.bind(x)
        error = self.layer.error(self.product.finish(call(self.copies[-1]), x), x_values)
        status = "ok" if error < self.tolerance else "wrong"
        us = round(self.time(call, case), 3) if timed else None
        return replace(case, us=us, error=float(f"{error:.2g}"), status=status)

    def time(self, call: Callable[[Any], torch.Tensor], case: Row) -> float:
        device = self.layer.device
        count = min(-(-ROTATION_BYTES // self.product.weight_bytes), MOST_COPIES[device.type])
        self.copies += [duplicate(self.copies[0]) for _ in range(count - len(self.copies))]
        is_short = 2 * case.M * case.N * case.K < SHORT_CALL_OPERATIONS
        weights = self.copies * (-(-FEWEST_SHORT_CALLS // count) if is_short else 1)

        def work() -> None:
            for weight in weights:
                call(weight)

        return microseconds(work, device) / len(weights)


def failure(case: Row, error: Exception, device: torch.device) -> Row:
    if isinstance(error, Unsupported):
        return replace(case, status=f"unsupported: {error}")
    traceback.print_exception(error, limit=-4)
    # After a fault of the GPU or a broken capture this raises, and a fresh process takes over.
    torch.randn(1, device=device).item()
    message = " ".join(str(error).split())[:200]
    return replace(case, status=f"failed: {type(error).__name__}: {message}")


def run_layer(cases: list[Row], device: torch.device, timed: bool, pipe: Connection) -> None:
    try:
        contender = Contender(cases[0], device)
    except Exception as error:
        status = failure(cases[0], error, device).status
        for case in cases:
            pipe.send(replace(case, status=status))
        return
    for case in cases:
        try:
            row = contender.run(case, timed)
        except Exception as error:
            row = failure(case, error, device)
        pipe.send(row)


def serve(device: torch.device, timed: bool, pipe: Connection) -> None:
    use_device(device)
    while True:  # until it is killed
        run_layer(pipe.recv(), device, timed, pipe)
        torch.cuda.empty_cache()
