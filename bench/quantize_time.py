"""Times quantizing one large layer on a GPU, from Python, with the wait for its checks."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import nibblemm as nm

SCHEMES = "w4a16-g128,w3a16-g64-zp,nf4-g64,w4a8,w8a8,fp8,fp8-b128,w4a4-h128"


def milliseconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", default=SCHEMES)
    parser.add_argument("--size", type=int, default=8192, help="N and K")
    options = parser.parse_args()
    dense = torch.randn(options.size, options.size, device="cuda", dtype=torch.bfloat16)
    print(f"{'ms':14} {'quantize':>9} {'search':>9} {'dequantize':>11}")
    for scheme in options.schemes.split(","):
        plain = milliseconds(partial(nm.quantize, dense, scheme))
        search = milliseconds(partial(nm.quantize, dense, scheme, search=True))
        back = milliseconds(nm.quantize(dense, scheme).dequantize)
        print(f"{scheme:14} {plain:9.3f} {search:9.2f} {back:11.3f}")


if __name__ == "__main__":
    main()
