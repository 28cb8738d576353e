"""cuSPARSELt's 2:4 products, through torch. It has no scales for X, so scaling is not timed."""

import contextlib
import functools
from collections.abc import Callable

import torch
from timing import microseconds
from torch import Tensor

from contest.problem import Layer, Matrix, Product

ROW_STEP = 16
TRIAL_CALLS = 4


def multiply(x: Tensor, writes_rows: bool, plan: tuple[int, ...], w: Tensor) -> Tensor:
    y = torch.ops.aten._cslt_sparse_mm(w, x.T, None, None, torch.bfloat16, writes_rows, *plan)
    return y if writes_rows else y.T


def fastest_call(x: Tensor, w: Tensor) -> Callable[[Tensor], Tensor]:
    """Y may come in either layout, by the default plan or by the one that its search finds."""

    def trial(writes_rows: bool, plan: tuple[int, ...]) -> None:
        call = functools.partial(multiply, x, writes_rows, plan)
        call(w)
        times[call] = microseconds(lambda: [call(w) for _ in range(TRIAL_CALLS)], x.device, 3)

    times: dict[Callable[[Tensor], Tensor], float] = {}
    search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
    trial(False, ())
    for writes_rows in (False, True):
        with contextlib.suppress(RuntimeError):  # it refuses some of its own plans
            algorithm, split_k, mode, _ = search(w, x.T, None, None, torch.bfloat16, writes_rows)
            trial(writes_rows, (algorithm, split_k, mode))
    return min(times, key=times.__getitem__)


def product(layer: Layer) -> Product:
    layer.need_gpu()
    layer.need_multiples(n=32, k=32)
    compressed = torch._cslt_compress(layer.w.codes)

    def bind(x: Matrix) -> Callable[[Tensor], Tensor]:
        return fastest_call(x.padded(-len(x.codes) % ROW_STEP).codes, compressed.clone())

    read_bytes = layer.w.codes.nbytes * 5 // 8  # its buffer may be larger
    is_fp8 = layer.w.kind == "e4m3"
    return Product(compressed, read_bytes, bind, layer.scale_sums, has_short_sum=is_fp8)
