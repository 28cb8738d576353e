"""humming-kernels' grouped products, in both modes that take rows of any count."""

import functools
import json
from collections.abc import Callable
from typing import Any

from contest.with_humming import load, tuning_for
from humming.testing.data import generate_moe_tensors
from torch import Tensor

from mixture.problem import (
    PRODUCTS,
    Batch,
    Call,
    Contender,
    Layer,
    Routing,
    packed_codes,
    ungated_products,
)

INDEXED, CONTIGUOUS = "indexed", "grouped_contiguous"
ROUTING_ARGUMENTS = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
N_STEP = 256  # what vLLM pads experts to


def product(module: Any, mode: str, ids: Tensor) -> Callable[..., Tensor]:
    tuning = tuning_for(module, ids.numel(), mode)
    # It loops over the experts, which is quicker on the host.
    _, *tables = generate_moe_tensors(ids.cpu(), module.num_experts, mode, tuning["block_shape"][0])
    named = zip(ROUTING_ARGUMENTS, tables, strict=True)
    return functools.partial(
        module,
        valid_shape_m=ids.numel(),
        compute_config=json.dumps({"gemm_type": mode}),
        tuning_config=json.dumps(tuning),
        **{name: table.to(ids.device) for name, table in named if table is not None},
    )


def contenders(layer: Layer) -> list[Contender]:
    stacks, turns = layer.distinct(), layer.turns
    modules = [
        load(packed_codes(w)[turns], w.scales()[turns], "int4", layer.group, n_step=N_STEP)
        for w in stacks
    ]

    def bind(mode: str, batch: Batch, routing: Routing) -> Call:
        first, second = (product(module, mode, routing.ids) for module in modules)
        if mode == CONTIGUOUS:
            return ungated_products(batch, lambda: first(batch.rows), second)
        # It gathers X itself, and keeps the picks in their own order.
        picks = layer.model.picks
        return ungated_products(batch, lambda: first(batch.x, top_k=picks), second, is_sorted=False)

    return [
        Contender(PRODUCTS, stacks, functools.partial(bind, mode), mode)
        for mode in (INDEXED, CONTIGUOUS)
    ]
