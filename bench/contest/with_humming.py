"""humming-kernels, with the configs of its own heuristics."""

import json
from collections.abc import Callable

import torch
from torch import Tensor

from contest.problem import GROUP, Layer, Matrix, Product, Unsupported, nibble_pairs

DTYPES = {"bf16": "bfloat16", "e4m3": "float8e4m3", "int4": "int4", "int8": "int8"}
TILE = 128  # its kernels need whole tiles


def product(layer: Layer) -> Product:
    layer.need_gpu()
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_class, get_heuristics_config

    scheme = layer.scheme
    layer.need_multiples(n=8, k=GROUP if scheme.grouped else 32)
    rules = get_heuristics_class()
    served = rules.b4_allowed_dtypes + rules.b8_allowed_dtypes + rules.b16_allowed_dtypes
    if DTYPES[scheme.activations] not in map(str, served):
        raise Unsupported(f"has no {scheme.activations} activations on this GPU")

    with layer.device:
        module = HummingLayer(
            shape_n=layer.n,
            shape_k=layer.k,
            weight_config={"dtype": DTYPES[scheme.weights], "group_size": GROUP * scheme.grouped},
            input_config={"dtype": DTYPES[scheme.activations]},
            pad_n_to_multiple=TILE,
            pad_k_to_multiple=TILE,
            torch_dtype=torch.bfloat16,
        )
    codes = layer.w.unsigned()
    if scheme.weights == "int4":
        codes = nibble_pairs(codes[:, ::2], codes[:, 1::2])
    scales = layer.w.scales.bfloat16()
    module.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scales})
    module.transform()
    config, locks = module.humming_config, module.locks

    def bind(x: Matrix) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        inputs = x.codes
        if x.kind == "int4":
            nibbles = inputs.view(torch.uint8) & 15
            inputs = nibble_pairs(nibbles[:, ::2], nibbles[:, 1::2])
        x_scales = None if x.kind == "bf16" else x.scales
        # What a plain call picks for this M. A plain call would compile for every other M too.
        tuning = json.dumps(get_heuristics_config(config, shape_m=len(inputs)))
        return lambda w: humming_forward(
            config, inputs, *w, input_scale=x_scales, locks=locks, tuning_config=tuning
        )

    weight = module.weight.data, module.weight_scale.data
    return Product(weight, codes.nbytes, bind, adds_parts_in_bf16=True)
