"""torch's grouped product, in bf16."""

import torch

from mixture.problem import PRODUCTS, Batch, Call, Contender, Layer, Routing, ungated_products


def contenders(layer: Layer) -> list[Contender]:
    stacks = layer.distinct(layer.scheme)
    first, second = (stack.dequantize("bfloat16")[layer.turns].mT for stack in stacks)

    def bind(batch: Batch, routing: Routing) -> Call:
        return ungated_products(
            batch,
            lambda: torch._grouped_mm(batch.rows, first, offs=routing.ends),
            lambda inner: torch._grouped_mm(inner, second, offs=routing.ends),
        )

    return [Contender(PRODUCTS, stacks, bind)]
