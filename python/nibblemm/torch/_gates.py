"""What lies between the two products of transformers' experts, as arguments of `nibblemm.moe`."""

import functools
from typing import Any

from torch import Tensor

from nibblemm.torch._layout import Layout

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_FORMULAS = {"_default_apply_gate": "plain", "GptOssExperts._apply_gate": "gpt-oss"}


def formula_of(dense_class: type) -> str:
    """ "own" for one that the kernels lack. Llama 4 has the plain one, and no method for it."""
    if (method := getattr(dense_class, "_apply_gate", None)) is None:
        return "plain"
    is_known = method.__module__.startswith("transformers.")
    return _FORMULAS.get(method.__qualname__, "own") if is_known else "own"


def own_activation(experts: Any, layout: Layout, rows: Tensor) -> Tensor:
    """The model's own code, on rows of the first product with the gate first."""
    if not getattr(experts, "has_gate", True):
        return experts.act_fn(rows)
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(layout.interleaved(rows, -1))
    gate, up = rows.chunk(2, -1)
    return experts.act_fn(gate) * up


def gate_options(experts: Any, layout: Layout) -> dict[str, Any]:
    """`layout` is that of the first product."""
    has_gate = experts._weight_names[0] == "gate_up_proj"
    formula = experts._formula if has_gate else "plain"
    if formula == "gpt-oss":
        return {"activation": "silu", "limit": experts.limit, "alpha": experts.alpha, "beta": 1.0}
    is_plain = formula == "plain" and not layout.is_interleaved
    if is_plain and (name := _ACTIVATIONS.get(type(experts.act_fn).__name__)):
        return {"activation": name}
    return {"activation": functools.partial(own_activation, experts, layout)}
