"""nibblemm's grouped products, and its whole layer."""

import functools

from torch import Tensor

import nibblemm as nm
from mixture.problem import LAYER, PRODUCTS, Batch, Call, Contender, Layer, Routing, gated_products


def contenders(layer: Layer) -> list[Contender]:
    stacks = layer.distinct(layer.scheme)
    first, second = (nm.stack(stack[e] for e in layer.turns) for stack in stacks)

    def products(batch: Batch, routing: Routing) -> Call:
        def both() -> Tensor:
            inner = nm.grouped_linear(
                batch.rows, first, routing.ends, activation="silu", gated=True, overlap=True
            )
            return nm.grouped_linear(inner, second, routing.ends, overlap=True)

        return gated_products(batch, both)

    def whole(batch: Batch, routing: Routing) -> Call:
        moe = functools.partial(nm.moe, batch.x, first, second, routing.ids, routing.weights)
        return Call(moe, moe)

    return [Contender(PRODUCTS, stacks, products), Contender(LAYER, stacks, whole)]
