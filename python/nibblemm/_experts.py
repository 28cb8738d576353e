"""The public functions on stacks of experts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nibblemm._gate import gate_flags
from nibblemm._linear import product_flags, run_product
from nibblemm._mixture import Formula, Mixture, check_formula, check_shapes, run_mixture
from nibblemm._place import Array
from nibblemm._weight import Weight, check_weight


def _check_array(name: str, array: Array) -> None:
    if not (isinstance(array, np.ndarray) or hasattr(array, "data_ptr")):
        kind = type(array).__name__
        raise TypeError(f"{name} is a {kind}; it must be a NumPy array or a torch tensor")


def _as_int32(name: str, array: Array, least: int, most: int) -> Array:
    """All values outside that range mean the same as its ends, so none wraps round."""
    _check_array(name, array)
    dtype = str(array.dtype).removeprefix("torch.")
    if dtype not in ("int32", "int64"):
        raise TypeError(f"{name} is {dtype}; it must be int32 or int64")
    if dtype == "int32":
        return array
    clipped = array.clip(least, most)
    return clipped.astype(np.int32) if isinstance(array, np.ndarray) else clipped.int()


def grouped_linear(
    x: Array,
    w: Weight,
    ends: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    x_scales: Array | None = None,
    out_dtype: Any = None,
    config: str | None = None,
    quantize_x: str | None = None,
    fast_accumulation: bool = False,
    overlap: bool = False,
    batch_invariant: bool = False,
) -> Array:
    """Multiplies each expert's rows of `x` [R, K], which is sorted by expert, by its weight.

    ends: [E], on the device. Expert e has the rows before `ends[e]` that no earlier one has. Rows
        that are left give zeros.
    bias: [E, N].

    The other arguments are those of `linear`.
    """
    check_weight("w", w)
    _check_array("x", x)
    if x.ndim != 2:
        raise ValueError(f"x has the shape {tuple(x.shape)}; it must be [R, K]")
    ends = _as_int32("ends", ends, 0, (1 << 31) - 1)
    ends = np.ascontiguousarray(ends) if isinstance(ends, np.ndarray) else ends.contiguous()
    flags = product_flags(fast_accumulation, overlap, batch_invariant, quantize_x)
    operands = {"ends": ends, "bias": bias, "x_scales": x_scales}
    return run_product(w, x, operands, out_dtype, config, flags | gate_flags(activation, gated))


def moe(
    x: Array,
    gate_up: Weight,
    down: Weight,
    ids: Array,
    weights: Array,
    activation: str | Callable[[Array], Array] = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    weights_on_input: bool = False,
    quantize_x: str | None = None,
    fast_accumulation: bool = False,
    batch_invariant: bool = False,
) -> Array:
    """y[m] = sum of weights[m, j] * down[e](activation(gate) * (up + beta)), for e = ids[m, j].

    `x` is [..., H], and `ids` and `weights` are [..., k]. An id that names no expert adds nothing.

    gate_up: [E, 2I, H], gate first; or [E, I, H], for experts that compute activation(gate) alone.
    down: [E, H, I].
    activation: "silu", "relu", "relu2", "gelu" or "gelu_tanh". For tensors, also a function from
        rows of the first product to rows of I, which then stands for the whole formula.
    limit: first, gate = min(gate, limit), and up is clamped to ±limit.
    alpha: silu gives gate * sigmoid(alpha * gate).
    weights_on_input: they multiply x[m], and not the expert's result.
    """
    flags = product_flags(fast_accumulation, False, batch_invariant, quantize_x)
    formula = activation, gate_up_bias, down_bias, limit, alpha, beta, weights_on_input
    return mix(x, gate_up, down, ids, weights, *formula, flags)


def mix(
    x: Array,
    gate_up: Weight,
    down: Weight,
    ids: Array,
    weights: Array,
    activation: str | Callable[[Array], Array] = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    weights_on_input: bool = False,
    flags: int = 0,
) -> Array:
    check_weight("gate_up", gate_up)
    check_weight("down", down)
    _check_array("x", x)
    _check_array("weights", weights)
    if limit is not None and not limit > 0:
        raise ValueError(f"limit is {limit}; it must be above 0, or None")
    function = activation if callable(activation) else None
    name = activation if isinstance(activation, str) or not function else "silu"
    formula = Formula(name, float(limit or 0), float(alpha), float(beta), bool(weights_on_input))  # type: ignore[arg-type]
    if function and (formula[1:4] != (0, 1, 0) or isinstance(x, np.ndarray)):
        raise ValueError(
            "activation is a function, which takes tensors, and no limit, alpha or beta"
        )
    stacks = (gate_up._format, gate_up._packed), (down._format, down._packed)
    ids = _as_int32("ids", ids, -1, gate_up._format.experts)
    mixture = Mixture(x, *stacks, ids, weights, gate_up_bias, down_bias, formula, flags)
    check_shapes(mixture)
    check_formula(formula, gate_up._format.n > down._format.k)
    if isinstance(x, np.ndarray):
        return run_mixture(mixture)
    import nibblemm._torch.mixture as on_tensors

    return on_tensors.moe(mixture, function)
