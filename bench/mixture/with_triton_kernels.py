"""The MXFP4 products of triton_kernels, as vLLM carries it and sets it up on Hopper."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton_kernels import matmul_ogs as ogs
from triton_kernels import tensor
from triton_kernels.routing import GatherIndx, RoutingData, compute_expt_data_torch
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor_details import layout

from mixture.problem import (
    PRODUCTS,
    Batch,
    Call,
    Contender,
    Layer,
    Routing,
    gated_products,
    packed_codes,
)

SCALES_A_STEP = 4  # the kernel reads this many along K at once, even past the last
NO_LIMIT = 1e4


def swizzle(few: Tensor, turns: list[int], choice: tuple[Any, Any], dtype: Any = None) -> Any:
    """Repeats the experts afterwards, since swizzling takes many times their memory."""
    kind, options = choice
    done = tensor.convert_layout(tensor.wrap_torch_tensor(few.mT, dtype), kind, **options)
    storage = tensor.Storage(done.storage.data.mT[turns].mT, done.storage.layout)
    return tensor.Tensor(storage, done.dtype, [len(turns), *done.shape[1:]])


def product(codes: Tensor, scales: Tensor, turns: list[int]) -> Callable[..., Tensor]:
    scales = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % SCALES_A_STEP))
    w = swizzle(codes, turns, layout.make_default_matmul_mxfp4_w_layout(1), tensor.FP4)
    w_scales = swizzle(scales, turns, layout.make_default_matmul_mxfp4_w_scale_layout(1))
    precision = ogs.PrecisionConfig(weight_scale=w_scales)
    return functools.partial(ogs.matmul_ogs, w=w, precision_config=precision)


def interleave_halves(stack: Tensor) -> Tensor:
    return stack.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def contenders(layer: Layer) -> list[Contender]:
    experts, picks, _, width = layer.model
    ogs.update_opt_flags_constraints({"split_k": 1})
    stacks = layer.distinct("mxfp4")
    gate_up, down = ((packed_codes(stack), stack.scales()) for stack in stacks)
    first = product(interleave_halves(gate_up[0]), interleave_halves(gate_up[1]), layer.turns)
    second = product(*down, layer.turns)
    # Its only gate is gpt-oss's, which adds 1 to up. The bias takes that off again.
    bias = torch.tensor([0.0, -1.0], device=layer.device).repeat(experts, width)
    formula = ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"))
    gate = ogs.FusedActivation(formula, (1.0, NO_LIMIT), reduction_n=2)

    def bind(batch: Batch, routing: Routing) -> Call:
        tiles = compute_expt_data_torch(routing.counts, experts, len(batch.rows))
        data = RoutingData(None, routing.counts, experts, picks, tiles)
        gather = GatherIndx(routing.order.int(), routing.order.argsort().int())

        def both() -> Tensor:
            inner = first(
                batch.x, bias=bias, routing_data=data, gather_indx=gather, fused_activation=gate
            )
            return second(inner, bias=None, routing_data=data)

        return gated_products(batch, both)

    return [Contender(PRODUCTS, stacks, bind)]
