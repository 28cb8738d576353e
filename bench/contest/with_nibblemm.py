"""nibblemm, with the config that it chooses: a stored measurement, or else its tree's."""

from collections.abc import Callable

import torch

import nibblemm as nm
from contest.problem import Layer, Matrix, Product


def product(layer: Layer) -> Product:
    scheme = layer.scheme
    scales = layer.w.scales.bfloat16() if scheme.grouped else layer.w.scales
    weight = nm.Weight.from_codes(layer.w.unsigned(), scales, scheme.name)
    fast = scheme.fast_accumulation

    def bind(x: Matrix) -> Callable[[nm.Weight], torch.Tensor]:
        x_scales = None if x.kind == "bf16" else x.scales
        return lambda w: nm.linear(
            x.codes, w, None, x_scales, torch.bfloat16, fast_accumulation=fast
        )

    return Product(weight, weight.nbytes, bind)
