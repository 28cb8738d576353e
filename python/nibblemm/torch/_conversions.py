"""The steps by which transformers makes dense stacks of experts, while it loads a model."""

import re
from typing import Any

from transformers.core_model_loading import ConversionOps, WeightConverter


def makes_stacks(step: Any) -> bool:
    return isinstance(step, WeightConverter) and any(
        re.search(r"experts\.(gate_up|up|down)_proj$", target) for target in step.target_patterns
    )


class _Unchanged(ConversionOps):
    def convert(self, input_dict: dict[str, Any], full_layer_name: str, **_: Any) -> dict[str, Any]:
        (tensor,) = input_dict.values()
        return {full_layer_name: tensor}


def with_stacks_on_cpu(steps: list[Any], places: list[str]) -> list[Any]:
    """So that the device holds one dense expert at a time. Only a converter can ask for that, so
    stacks that are saved whole get one too."""
    if not places or not hasattr(WeightConverter, "force_cpu"):
        return steps
    names = sorted({".".join(place.split(".")[-2:]) for place in places})
    steps = steps + [WeightConverter(f"{name}$", name, [_Unchanged()]) for name in names]
    for step in filter(makes_stacks, steps):
        step.force_cpu = True
    return steps


def forget_added_steps(model: Any) -> None:
    """Saving would try to undo them."""
    if steps := getattr(model, "_weight_conversions", None):
        steps[:] = [s for s in steps if _Unchanged not in map(type, getattr(s, "operations", ()))]
