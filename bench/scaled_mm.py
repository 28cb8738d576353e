"""Times `fp8` beside torch's row-wise `_scaled_mm`, on the same codes, with bf16 out.

Each time is of one CUDA graph whose calls rotate over more weights than the L2 cache holds. Each
result is checked first. The best config is found by one sweep, and then timed afresh.
"""

import copy
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from timing import compile_together, make_parser, microseconds, start_on

import nibblemm as nm

LAYERS = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 8192), (57344, 8192)]
LLM_SHAPES = [(m, n, k) for n, k in LAYERS for m in (1, 16, 64, 256, 1024, 4096)]
ROTATION_BYTES = 110_000_000
MOST_COPIES = 256
SHORT_CALL_OPERATIONS = 10**11  # a graph of shorter calls goes round several times


class Layer:
    def __init__(self, n: int, k: int, device: torch.device, fast: bool) -> None:
        self.device, self.fast = device, fast
        self.w = nm.quantize(torch.randn(n, k, dtype=torch.bfloat16, device=device), "fp8")
        self.w_scales = self.w.scales().view(1, n)
        copies = range(min(-(-ROTATION_BYTES // (n * k)), MOST_COPIES))
        self.packed = [copy.deepcopy(self.w) for _ in copies]
        self.plain = [self.w.codes().view(torch.float8_e4m3fn).T for _ in copies]

    def activations(self, m: int) -> tuple[torch.Tensor, torch.Tensor]:
        return nm.quantize_activations(torch.randn(m, self.w.shape[1], device=self.device), self.w)

    def configs(self, m: int) -> list[str]:
        return nm.configs(self.w, m, torch.float8_e4m3fn, fast_accumulation=self.fast)

    def ours(self, x: Any, config: str | None, i: int = 0) -> torch.Tensor:
        w = self.packed[i]
        return nm.linear(x[0], w, None, x[1], torch.bfloat16, config, fast_accumulation=self.fast)

    def theirs(self, x: Any, i: int = 0) -> torch.Tensor:
        options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": self.fast}
        return torch._scaled_mm(x[0], self.plain[i], x[1], self.w_scales, **options)

    def measure(self, m: int) -> tuple[float, float, float, str]:
        x = self.activations(m)
        wanted = self.theirs(x)
        is_short = 2 * wanted.numel() * self.w.shape[1] < SHORT_CALL_OPERATIONS
        indices = list(range(len(self.packed))) * (4 if is_short else 1)

        def time(call: Callable[[int], torch.Tensor], repeats: int = 7) -> float:
            error = float((call(0) - wanted).norm() / wanted.norm())
            if not error < 2**-7:
                raise SystemExit(f"M={m}, {self.w}: the results differ by {error:.2g}")

            def work() -> None:
                for i in indices:
                    call(i)

            return microseconds(work, self.device, repeats) / len(indices)

        def time_ours(config: str | None, repeats: int = 7) -> float:
            return time(functools.partial(self.ours, x, config), repeats)

        best = min(self.configs(m), key=lambda config: time_ours(config, repeats=2))
        return time(functools.partial(self.theirs, x)), time_ours(None), time_ours(best), best


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--shape", action="append", help="MxNxK; by default the LLM shapes")
    parser.add_argument("--fast-accumulation", action="store_true", help="on both sides")
    args = parser.parse_args()
    if args.device.type != "cuda":
        parser.error("torch has a row-wise _scaled_mm on GPUs only")
    shapes = [tuple(map(int, text.split("x"))) for text in args.shape or []] or LLM_SHAPES
    start_on(args.device)
    sizes = {(n, k) for _, n, k in shapes}
    layers = {(n, k): Layer(n, k, args.device, args.fast_accumulation) for n, k in sorted(sizes)}

    first_calls: dict[str, Callable[[], Any]] = {}
    for m, n, k in shapes:
        layer = layers[n, k]
        x = layer.activations(1)
        for config in layer.configs(m):
            first_calls.setdefault(config, functools.partial(layer.ours, x, config))
    compile_together(list(first_calls.values()), args.device)

    print(f"{'M':>6}{'N':>7}{'K':>7}{'torch us':>11}{'default us':>12}{'best us':>10}  best config")
    speedups = []
    for m, n, k in shapes:
        theirs, default, best, config = layers[n, k].measure(m)
        torch.cuda.empty_cache()
        speedups.append((theirs / default, theirs / best))
        print(
            f"{m:>6}{n:>7}{k:>7}{theirs:>11.1f}{default:>12.1f}{best:>10.1f}  {config}", flush=True
        )
    default, best = map(statistics.geometric_mean, zip(*speedups, strict=True))
    print(f"speed-up over torch, geometric mean: default {default:.3f}, best {best:.3f}")


if __name__ == "__main__":
    main()
