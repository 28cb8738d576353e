"""Runs each kind of job at its usual size and at ten times that, on the CPU, and gives the
processor time and the peak memory of its process."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

PRELUDE = """
import numpy as np, nibblemm as nm
def ones(*shape): return np.ones(shape, np.float16)
"""


def python(code: str) -> list[str]:
    return [sys.executable, "-c", PRELUDE + code]


def shapes(count: int) -> list[tuple[int, int, int]]:
    draw = random.Random(0).uniform
    return [
        (int(2 ** draw(0, 12)), int(2 ** draw(8, 15)), int(2 ** draw(8, 14))) for _ in range(count)
    ]


def plan(size: int) -> list[str]:
    Path("shapes").write_text("".join(f"{m}x{n}x{k}\n" for m, n, k in shapes(size)))
    return ["nibblemm", "plan", "--device=cpu", "--scheme=w4a8", "--shapes=shapes"]


def fit(size: int) -> list[str]:
    """The times are made up: whole waves of tiles, with noise."""
    noise = random.Random(1).uniform
    tiles = [(2**i, 64 * j) for i in range(3, 9) for j in range(1, 5)]
    with Path("sweep").open("w") as file:
        print("processors,scheme,M,N,K,config,tile_m,tile_n,tile_k,us", file=file)
        for m, n, k in shapes(size):
            for rows, cols in tiles:
                waves = -(-(-m // rows * (-n // cols)) // 132)
                us = (2 + waves * k * (rows + 32) * cols / 2e7) * noise(1, 1.05)
                print(f"132,w4a8,{m},{n},{k},m{rows}-n{cols},{rows},{cols},128,{us:.4g}", file=file)
    return ["nibblemm", "fit", "sweep"]


def layer(size: int) -> list[str]:
    return python(f"nm.linear(ones(64, 4096), nm.quantize(ones({size}, 4096), 'w4a8-g128'))")


def rows(size: int) -> list[str]:
    return python(f"nm.linear(ones({size}, 4096), nm.quantize(ones(1024, 4096), 'w4a8-g128'))")


def layers(size: int) -> list[str]:
    return python(
        f"for k in range(1, {size} + 1):\n"
        "    nm.linear(ones(1, 1 + k % 100), nm.quantize(ones(1 + k // 100, 1 + k % 100), 'w8a8'))"
    )


def file_of_weights(size: int) -> list[str]:
    return python(
        "w = nm.quantize(ones(256, 1024), 'nf4-g64')\n"
        f"nm.save('model', {{str(i): w for i in range({size})}}); nm.load('model')"
    )


JOBS: list[tuple[str, int, Callable[[int], list[str]]]] = [
    ("quantize and multiply: rows of W", 4096, layer),
    ("multiply: rows of X", 4096, rows),
    ("multiply: distinct shapes", 1000, layers),
    ("save and load: weights", 300, file_of_weights),
    ("plan: shapes", 1000, plan),
    ("fit: shapes, of 24 configs", 500, fit),
]


def measure(command: list[str]) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NIBBLEMM_CACHE_DIR": "cache"}
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return f"{usage.ru_utime + usage.ru_stime:7.2f} s {usage.ru_maxrss / 1024:5.0f} MiB"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{'job':34}{'size':>6}{'at that size':>19}{'at ten times':>19}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, size, prepare in JOBS:
            print(f"{name:34}{size:6}{measure(prepare(size))}{measure(prepare(10 * size))}")


if __name__ == "__main__":
    main()
