"""GemLite, with its shipped configs, and its own autotuning on shapes that they lack."""

from collections.abc import Callable

import torch
from torch import Tensor

from contest.problem import GROUP, Layer, Matrix, Product


def product(layer: Layer) -> Product:
    layer.need_gpu()
    from gemlite import core, helper

    w, grouped = layer.w, layer.scheme.grouped
    layer.need_multiples(k=GROUP if grouped else 32)
    if grouped:
        maker = helper.A16Wn(layer.device, torch.bfloat16)
        module = maker.from_weights(w.unsigned(), w.scales, torch.full_like(w.scales, 8), 4, GROUP)
    else:
        fp8 = w.codes.is_floating_point() and w.codes.dtype
        maker = helper.A8W8_dynamic(layer.device, torch.bfloat16, fp8)
        module = maker.from_weights(w.codes, scales=w.scales)
    meta = module.get_meta_args()

    def bind(x: Matrix) -> Callable[[tuple[Tensor, ...]], Tensor]:
        if grouped:
            return lambda w: core.forward_functional(x.codes, None, list(w), meta)
        # Its layer would quantize X again, so this calls the kernel that the layer calls.
        kernel = core.GEMLITE_TRITON_MAPPING[core.get_matmul_type(len(x.codes), module.W_nbits)]
        type_id = module.input_dtype.value * 100 + module.W_nbits
        return lambda w: kernel.forward(x.codes, *w[:3], x.scales, *meta[1:-1], True, type_id, 0.0)

    weight = tuple(tensor.data for tensor in module.get_tensor_args())
    return Product(weight, module.W_q.nbytes, bind, has_short_sum=True)
