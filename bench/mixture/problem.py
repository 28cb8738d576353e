"""The weights, tokens and routings that every library gets, and the check of a result."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from contest.problem import nibble_pairs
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
    "tiny": Model(8, 2, 256, 128),
}
SKEWS = {"even": 0.0, "skewed": 1.0}
"""The r-th most popular expert is drawn in proportion to r to the minus this."""
DISTINCT_EXPERTS = 3
PRODUCTS, LAYER = "products", "layer"


class Layer:
    """Its experts repeat a few distinct ones, each in memory of its own."""

    def __init__(self, model: Model, scheme: str, device: torch.device) -> None:
        self.model, self.scheme, self.device = model, scheme, device
        self.turns = [e % DISTINCT_EXPERTS for e in range(model.experts)]
        self.group = 64 if model.hidden % 128 or model.width % 128 else 128

    def generator(self, seed: int) -> torch.Generator:
        """A broken capture would spoil the global one for the libraries that follow."""
        return torch.Generator(self.device).manual_seed(seed)

    def normal(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=self.device, dtype=torch.bfloat16)

    def distinct(self, scheme: str | None = None) -> list[nm.Weight]:
        """Both stacks of the distinct experts, by default in the peers' integer scheme."""
        _, _, hidden, width = self.model
        generator, scheme = self.generator(0), scheme or f"w4a16-g{self.group}"
        return [
            nm.quantize(self.normal(generator, DISTINCT_EXPERTS, n, k) / k**0.5, scheme)
            for n, k in ((2 * width, hidden), (hidden, width))
        ]


def packed_codes(stack: nm.Weight) -> Tensor:
    codes = stack.codes()
    return nibble_pairs(low=codes[..., ::2], high=codes[..., 1::2])


def gate(gate_up: Tensor) -> Tensor:
    gates, ups = gate_up.float().chunk(2, -1)
    return (torch.nn.functional.silu(gates) * ups).bfloat16()


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor
    order: Tensor  # the picks, sorted by expert
    counts: Tensor
    ends: Tensor


def random_routing(layer: Layer, tokens: int, skew: float, generator: torch.Generator) -> Routing:
    experts, picks, _, _ = layer.model
    popularity = (torch.randperm(experts, generator=generator, device=layer.device) + 1.0) ** -skew
    ids = torch.multinomial(popularity.expand(tokens, -1), picks, generator=generator)
    weights = layer.normal(generator, tokens, picks).float().softmax(-1)
    order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=experts)
    return Routing(ids.int(), weights, order, counts.int(), counts.cumsum(0).int())


class Batch:
    """`rows` and `inner` stand for the inputs of the two products, under every routing."""

    def __init__(self, layer: Layer, tokens: int, skew: float) -> None:
        model, generator = layer.model, layer.generator(tokens)
        count = 16 if tokens < 64 else 4
        self.routings = [random_routing(layer, tokens, skew, generator) for _ in range(count)]
        self.x = layer.normal(generator, tokens, model.hidden)
        self.rows = self.x[self.routings[0].order // model.picks]
        self.inner = layer.normal(generator, len(self.rows), model.width)

    def combine(self, results: Tensor, is_sorted: bool = True) -> Tensor:
        """Y under the first routing, from the second product's row for each pick."""
        routing = self.routings[0]
        results = results[routing.order.argsort()] if is_sorted else results
        weights = routing.weights.bfloat16()[:, None]
        return (weights @ results.view(*routing.ids.shape, -1)).squeeze(1)

    def error(self, y: Tensor, first: nm.Weight, second: nm.Weight) -> float:
        """The relative error of `y`, under the first routing."""
        routing, wanted = self.routings[0], torch.zeros_like(self.x, dtype=torch.float32)
        for e in range(DISTINCT_EXPERTS):
            gate_up, down = (stack[e].dequantize("bfloat16") for stack in (first, second))
            shares = (routing.weights * (routing.ids % DISTINCT_EXPERTS == e)).sum(-1, keepdim=True)
            wanted += shares * (gate(self.x @ gate_up.T) @ down.T)
        return float((y - wanted).norm() / wanted.norm())


class Call(NamedTuple):
    timed: Callable[[], object]
    y: Callable[[], Tensor]  # right only under a batch's first routing


class Contender(NamedTuple):
    part: str
    stacks: list[nm.Weight]  # of the distinct experts, for the check
    bind: Callable[[Batch, Routing], Call]
    mode: str = ""


def ungated_products(
    batch: Batch,
    first: Callable[[], Tensor],
    second: Callable[[Tensor], Tensor],
    is_sorted: bool = True,
) -> Call:
    """For a library that leaves the gate to another kernel, which is not timed."""
    return Call(
        lambda: (first(), second(batch.inner)),
        lambda: batch.combine(second(gate(first())), is_sorted),
    )


def gated_products(batch: Batch, both: Callable[[], Tensor]) -> Call:
    return Call(both, lambda: batch.combine(both()))
