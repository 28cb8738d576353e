"""Choosing configs by measurement."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from nibblemm import _native
from nibblemm._gate import gate_flags
from nibblemm._linear import activation_dtype, output_dtype, product_flags, row_count
from nibblemm._places import place_of
from nibblemm._product import operand_flags
from nibblemm._weight import Weight, check_weight

_demands: list[tuple[int, tuple[int, float]]] = []
"""The thread and the demand of each `tuning` block that is open."""
_demands_lock = threading.Lock()


def _apply_newest_demand() -> None:
    with _demands_lock:
        _native.set_demand(*(_demands[-1][1] if _demands else (0, 0.0)))


def _forget_other_threads() -> None:
    """A forked child has none of them, to end their blocks or to release the lock."""
    global _demands_lock
    _demands_lock = threading.Lock()
    _demands[:] = [block for block in _demands if block[0] == threading.get_ident()]
    _apply_newest_demand()


os.register_at_fork(after_in_child=_forget_other_threads)


def _demand(exhaustive: bool, seconds: float | None) -> tuple[int, float]:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"seconds is {seconds}; it must be above 0, or None for the default")
    return _native.EXHAUSTIVE if exhaustive else _native.MEASURE, float(seconds or 0)


def tune(
    w: Weight,
    m: int,
    x_dtype: Any = None,
    out_dtype: Any = None,
    *,
    exhaustive: bool = False,
    seconds: float | None = None,
    activation: str | None = None,
    gated: bool = False,
    quantize_x: str | None = None,
    fast_accumulation: bool = False,
    overlap: bool = False,
    batch_invariant: bool = False,
    operands: Iterable[str] = (),
) -> str:
    """Measures configs for `m` rows on the weight's device, and returns the winner's name.

    `linear` then uses it, in this process and in later ones, for each weight of the same scheme and
    shape, with these dtypes and options. A problem that has a winner is not measured again.

    x_dtype: by default bfloat16 on a GPU, and float32 on the CPU.
    exhaustive: time every config that suits `m`, and not only the most promising.
    seconds: the time limit; by default 2.5, or none with `exhaustive`.
    operands: the names of the arrays beside `x` that `linear` will get. Some need other kernels.
    """
    check_weight("w", w)
    place = place_of("w", w._packed)
    flags = product_flags(fast_accumulation, overlap, batch_invariant, quantize_x)
    x_id = activation_dtype(w, x_dtype, flags)
    return _native.tune(
        place.context,
        place.stream(),
        w._format.raw,
        x_id,
        output_dtype(x_id, out_dtype),
        row_count(m),
        flags | gate_flags(activation, gated) | operand_flags(operands),
        *_demand(exhaustive, seconds),
    )


def _has_recorded_graphs() -> bool:
    """Whether torch.compile holds CUDA graphs, which replay kernels and never call the library."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    containers = getattr(getattr(trees, "local", None), "tree_manager_containers", {})
    return any(container.tree_manager is not None for container in containers.values())


@contextlib.contextmanager
def _bypass_recorded_graphs() -> Iterator[None]:
    import torch

    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.compiler.reset()


@contextlib.contextmanager
def tuning(*, exhaustive: bool = False, seconds: float | None = None) -> Iterator[None]:
    """Within the block, each product on any thread is measured first, unless it has a winner.

    The arguments are those of `tune`, and `seconds` counts for each shape. Compiled models need no
    change. If some have already recorded CUDA graphs (mode="reduce-overhead"), the block runs them
    eagerly and then resets torch.compile, so that their next calls record the winners.
    """
    block = (threading.get_ident(), _demand(exhaustive, seconds))
    with _bypass_recorded_graphs() if _has_recorded_graphs() else contextlib.nullcontext():
        _demands.append(block)
        try:
            _apply_newest_demand()
            yield
        finally:
            with _demands_lock:
                _demands.remove(block)
            _apply_newest_demand()
