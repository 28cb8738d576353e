"""One layer of a mixture of experts, beside torch's grouped product in bf16.

"products" are the two grouped products alone, on rows that are sorted already; nibblemm's first
also applies the gate. "moe" is the whole layer, from ids and weights to Y. Each time is the median
of several replays of one CUDA graph, whose calls differ in their routing. Y is checked first.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from timing import make_parser, microseconds, start_on
from torch import Tensor

import nibblemm as nm


class Model(NamedTuple):
    experts: int
    picks: int
    hidden: int
    width: int


MODELS = {
    "qwen3-30b-a3b": Model(128, 8, 2048, 768),
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
    "deepseek-v3": Model(256, 8, 7168, 2048),
    "gpt-oss-120b": Model(128, 4, 2880, 2880),
}
SKEWS = {"even": 0.0, "skewed": 1.0}
"""The r-th most popular expert is drawn in proportion to r to the minus this."""
DISTINCT_EXPERTS, CHECKED_TOKENS = 3, 16


class Stack(NamedTuple):
    quantized: nm.Weight
    dense: Tensor


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor
    ends: Tensor


def random_stack(scheme: str, experts: int, n: int, k: int, device: torch.device) -> Stack:
    few = nm.quantize(
        torch.randn(DISTINCT_EXPERTS, n, k, device=device).bfloat16() / k**0.5, scheme
    )
    turns = [e % DISTINCT_EXPERTS for e in range(experts)]
    return Stack(nm.stack(few[e] for e in turns), few.dequantize("bfloat16")[turns])


def random_routing(model: Model, tokens: int, skew: float, device: torch.device) -> Routing:
    popularity = (torch.randperm(model.experts, device=device) + 1.0) ** -skew
    ids = torch.multinomial(popularity.expand(tokens, -1), model.picks)
    ends = ids.flatten().bincount(minlength=model.experts).cumsum(0)
    return Routing(ids.int(), torch.randn(ids.shape, device=device).softmax(-1), ends.int())


def check(x: Tensor, first: Stack, second: Stack, routing: Routing) -> None:
    y = nm.moe(x, first.quantized, second.quantized, routing.ids, routing.weights)
    x, y, ids, weights = (each[-CHECKED_TOKENS:] for each in (x, y, routing.ids, routing.weights))
    wanted = torch.zeros_like(y, dtype=torch.float32)
    for e in range(DISTINCT_EXPERTS):
        gate, up = (x @ first.dense[e].T).float().chunk(2, -1)
        results = (torch.nn.functional.silu(gate) * up).bfloat16() @ second.dense[e].T
        wanted += (weights * (ids % DISTINCT_EXPERTS == e)).sum(-1, keepdim=True) * results
    # Schemes that round X to 8 bits stray by up to about 5%.
    if not (error := float((y - wanted).norm() / wanted.norm())) < 0.1:
        raise ValueError(f"Y is off by {error:.0%}")


def times(model: Model, first: Stack, second: Stack, tokens: int, skew: float) -> list[float]:
    device = first.dense.device
    routings = [
        random_routing(model, tokens, skew, device) for _ in range(16 if tokens < 64 else 4)
    ]
    x = torch.randn(tokens, model.hidden, device=device).bfloat16()
    rows = x.repeat(model.picks, 1)
    inner = torch.randn(len(rows), model.width, device=device).bfloat16()
    check(x, first, second, routings[0])

    def in_torch(routing: Routing) -> None:
        torch._grouped_mm(rows, first.dense.mT, offs=routing.ends)
        torch._grouped_mm(inner, second.dense.mT, offs=routing.ends)

    def products(routing: Routing) -> None:
        gated = nm.grouped_linear(
            rows, first.quantized, routing.ends, activation="silu", gated=True, overlap=True
        )
        nm.grouped_linear(gated, second.quantized, routing.ends, overlap=True)

    def moe(routing: Routing) -> None:
        nm.moe(x, first.quantized, second.quantized, routing.ids, routing.weights)

    def time_of(call: Callable[[Routing], None]) -> float:
        call(routings[0])
        return microseconds(lambda: [*map(call, routings)], device) / len(routings)

    return [*map(time_of, (in_torch, products, moe))]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--scheme", default="w4a16-g128")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096])
    args = parser.parse_args()
    start_on(args.device)
    print(f"{'microseconds':<22}{'tokens':>7}{'torch, products':>17}{'products':>10}{'moe':>10}")
    for name in args.models:
        model = experts, _, hidden, width = MODELS[name]
        first = random_stack(args.scheme, experts, 2 * width, hidden, args.device)
        second = random_stack(args.scheme, experts, hidden, width, args.device)
        for routing, skew in SKEWS.items():
            for tokens in args.tokens:
                theirs, products, whole = times(model, first, second, tokens, skew)
                cells = f"{tokens:>7}{theirs:>17.1f}{products:>10.1f}{whole:>10.1f}"
                print(f"{name:<15}{routing:<7}{cells}", flush=True)


if __name__ == "__main__":
    main()
