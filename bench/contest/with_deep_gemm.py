"""DeepGEMM's block-scaled fp8 product, on its own or out of vLLM's wheel."""

from collections.abc import Callable

import torch
from torch import Tensor

from contest.problem import GROUP, Layer, Matrix, Product


def product(layer: Layer) -> Product:
    layer.need_gpu()
    layer.need_multiples(n=8, k=GROUP)
    import deep_gemm

    def bind(x: Matrix) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        # Given scales in any other layout, each call would transpose them first.
        operand = x.codes, deep_gemm.get_mn_major_tma_aligned_tensor(x.scales)

        def call(w: tuple[Tensor, Tensor]) -> Tensor:
            y = x.codes.new_empty(len(x.codes), layer.n, dtype=torch.bfloat16)
            deep_gemm.fp8_gemm_nt(operand, w, y)
            return y

        return call

    return Product((layer.w.codes, layer.w.scales), layer.w.codes.nbytes, bind)
