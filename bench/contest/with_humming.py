"""humming-kernels, with the configs of its own heuristics."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from contest.problem import GROUP, Layer, Matrix, Product, Unsupported, nibble_pairs

DTYPES = {"bf16": "bfloat16", "e4m3": "float8e4m3", "int4": "int4", "int8": "int8"}
TILE = 128  # its kernels need whole tiles


def load(
    codes: Tensor, scales: Tensor, kind: str, group: int, x_kind: str = "bf16", n_step: int = TILE
) -> Any:
    """Its layer, from packed bytes: a matrix, or a stack of experts."""
    from humming.layer import HummingLayer

    with codes.device:
        module = HummingLayer(
            shape_n=codes.shape[-2],
            shape_k=codes.shape[-1] * (2 if kind == "int4" else 1),
            weight_config={"dtype": DTYPES[kind], "group_size": group},
            input_config={"dtype": DTYPES[x_kind]},
            pad_n_to_multiple=n_step,
            pad_k_to_multiple=TILE,
            num_experts=len(codes) if codes.ndim == 3 else None,
            torch_dtype=torch.bfloat16,
        )
    module.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scales.bfloat16()})
    module.transform()
    return module


def tuning_for(module: Any, rows: int, mode: str = "dense") -> dict[str, Any]:
    """What a plain call picks for these rows. A plain call would compile for every other count."""
    from humming.tune import get_heuristics_config

    return get_heuristics_config(module.humming_config, shape_m=rows, gemm_type=mode)


def product(layer: Layer) -> Product:
    layer.need_gpu()
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_class

    scheme = layer.scheme
    layer.need_multiples(n=8, k=GROUP if scheme.grouped else 32)
    rules = get_heuristics_class()
    served = rules.b4_allowed_dtypes + rules.b8_allowed_dtypes + rules.b16_allowed_dtypes
    if DTYPES[scheme.activations] not in map(str, served):
        raise Unsupported(f"has no {scheme.activations} activations on this GPU")

    codes = layer.w.unsigned()
    if scheme.weights == "int4":
        codes = nibble_pairs(codes[:, ::2], codes[:, 1::2])
    module = load(codes, layer.w.scales, scheme.weights, GROUP * scheme.grouped, scheme.activations)
    config, locks = module.humming_config, module.locks

    def bind(x: Matrix) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        inputs = x.codes
        if x.kind == "int4":
            nibbles = inputs.view(torch.uint8) & 15
            inputs = nibble_pairs(nibbles[:, ::2], nibbles[:, 1::2])
        x_scales = None if x.kind == "bf16" else x.scales
        tuning = json.dumps(tuning_for(module, len(inputs)))
        return lambda w: humming_forward(
            config, inputs, *w, input_scale=x_scales, locks=locks, tuning_config=tuning
        )

    weight = module.weight.data, module.weight_scale.data
    return Product(weight, codes.nbytes, bind, has_short_sum=True)
