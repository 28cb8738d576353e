"""The host time of an eager call of `Linear` with no gradient, beside `torch.nn.Linear`'s.

The layer is small and each burst of calls is short, so the GPU never holds the host up.
"""

import statistics
import time

import torch
from timing import make_parser, start_on, wait_for

from nibblemm.torch import Linear

BURST, BURSTS = 100, 60


def host_microseconds(layers: list[torch.nn.Module], x: torch.Tensor) -> list[float]:
    """The layers take turns, so that a drift in the host's speed meets them all."""
    times: list[list[float]] = [[] for _ in layers]
    for _ in range(BURSTS):
        for layer, samples in zip(layers, times, strict=True):
            wait_for(x.device)
            start = time.perf_counter()
            for _ in range(BURST):
                layer(x)
            samples.append((time.perf_counter() - start) / BURST * 1e6)
    return [statistics.median(samples) for samples in times]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--schemes", nargs="+", default=["w4a16-g128", "nf4-g64", "w8a8", "w4a8"])
    parser.add_argument("--width", type=int, default=512, help="N and K")
    args = parser.parse_args()
    start_on(args.device)
    x = torch.randn(1, 1, args.width, dtype=torch.bfloat16, device=args.device)
    print(f"{'layer':<16}{'bias':>6}{'us a call':>11}{'ratio':>7}")
    for bias in (False, True):
        dense = torch.nn.Linear(args.width, args.width, bias, args.device, x.dtype)
        layers: list[torch.nn.Module] = [dense]
        layers += [Linear.from_dense(dense, scheme) for scheme in args.schemes]
        times = host_microseconds(layers, x)
        for name, taken in zip(["nn.Linear", *args.schemes], times, strict=True):
            print(f"{name:<16}{bias!s:>6}{taken:>11.2f}{taken / times[0]:>7.2f}", flush=True)


if __name__ == "__main__":
    main()
