"""Runs cases in other processes, so that a library that crashes or hangs loses one layer alone."""

import itertools
import multiprocessing
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from contest.measure import serve
from contest.results import Row

PROCESSES = multiprocessing.get_context("forkserver")  # CUDA does not survive a plain fork
PROCESSES.set_forkserver_preload(["torch"])
MOST_CRASHES = 2  # of one library in one scheme; then its other layers are not tried


class Worker:
    def __init__(self, device: torch.device, timed: bool) -> None:
        self.pipe, far_end = PROCESSES.Pipe()
        self.process = PROCESSES.Process(target=serve, args=(device, timed, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def run(self, cases: list[Row], timeout: float, report: Callable[[Row], None]) -> bool:
        """Reports a row for each case. Gives False if the process was lost."""
        done = 0
        try:
            self.pipe.send(cases)
            while done < len(cases) and self.pipe.poll(timeout):
                report(self.pipe.recv())
                done += 1
            why = f"no answer in {timeout:g} s"
        except (EOFError, ConnectionError):
            self.process.join()
            why = f"the process ended with status {self.process.exitcode}"
        for case in cases[done:]:
            report(replace(case, status=f"failed: {why}"))
        return done == len(cases)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run_cases(
    cases: list[Row],
    device: torch.device,
    report: Callable[[Row], None],
    timeout: float,
    timed: bool = True,
    jobs: int = 1,
) -> None:
    """The cases of a layer must be adjacent. With several jobs, threads call `report`."""
    layers: queue.SimpleQueue[list[Row]] = queue.SimpleQueue()
    for _, layer_cases in itertools.groupby(cases, Row.layer):
        layers.put(list(layer_cases))
    for _ in range(jobs):
        layers.put([])
    crashes: list[tuple[str, str]] = []

    def drain() -> None:
        worker = None
        while layer := layers.get():
            entry = layer[0].library, layer[0].scheme
            if crashes.count(entry) >= MOST_CRASHES:
                for case in layer:
                    report(replace(case, status="failed: not tried, after two crashes"))
                continue
            worker = worker or Worker(device, timed)
            if not worker.run(layer, timeout, report):
                crashes.append(entry)
                worker.stop()
                worker = None
        if worker:
            worker.stop()

    if jobs == 1:
        return drain()
    with ThreadPoolExecutor(jobs) as pool:
        for job in [pool.submit(drain) for _ in range(jobs)]:
            job.result()
