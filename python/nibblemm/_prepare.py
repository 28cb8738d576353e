"""Compiling kernels ahead of the products that need them."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nibblemm import _native
from nibblemm._gate import gate_flags
from nibblemm._linear import activation_dtype, output_dtype, product_flags, row_count
from nibblemm._places import place_of
from nibblemm._product import operand_flags
from nibblemm._weight import Weight, check_weight


def prepare(
    weights: Iterable[Weight],
    max_m: int,
    x_dtype: Any = None,
    out_dtype: Any = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    quantize_x: str | None = None,
    fast_accumulation: bool = False,
    overlap: bool = False,
    batch_invariant: bool = False,
    operands: Iterable[str] = (),
) -> None:
    """Compiles and loads, on all cores, every kernel that `linear` needs for these weights and up
    to `max_m` rows. The other arguments are those of `tune`."""
    flags = product_flags(fast_accumulation, overlap, batch_invariant, quantize_x) | operand_flags(
        operands
    )
    flags |= gate_flags(activation, gated)
    problems: dict[tuple[int, bytes, int, int], None] = {}
    for i, w in enumerate(weights):
        check_weight(f"weights[{i}]", w)
        x_id = activation_dtype(w, x_dtype, flags)
        context = place_of("w", w._packed).context
        problems[context, w._format.raw, x_id, output_dtype(x_id, out_dtype)] = None
    powers = [1 << bit for bit in range((row_count(max_m) - 1).bit_length() + 1)]
    jobs = [
        (*problem, power // 2 + 1, min(power, max_m), flags | alignment)
        for alignment in (_native.ALIGNED_X, 0)
        for problem in problems
        for power in powers
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda job: _native.prepare(*job), jobs))
