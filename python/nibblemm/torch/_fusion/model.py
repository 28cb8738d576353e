"""`fuse` and `unfuse`."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from nibblemm.torch._fusion.codes import is_for_torch, treatment_of
from nibblemm.torch._fusion.planner import Planner, uninstall
from nibblemm.torch._fusion.scope import Kind
from nibblemm.torch._linear import is_quantized
from nibblemm.torch._offload import check_not_on_disk
from nibblemm.torch._quantize import summary


@dataclass(frozen=True, repr=False)
class Fusions:
    """What `fuse` did. It prints as a summary."""

    fused: dict[str, tuple[str, ...]]
    """What was done for each quantized layer."""
    left: dict[str, str]
    """Why each other one was left alone."""

    def __repr__(self) -> str:
        done = {name: ", ".join(words) for name, words in self.fused.items()}
        lines = summary("fused", done) + summary("left", self.left)
        return "\n".join(lines) or "the model has no quantized layer"


def _in_effect(layer: Any, kinds: set[Kind]) -> tuple[str, ...]:
    """The others act once the layer quantizes X."""
    fmt = layer.weight._format
    treatment = treatment_of(fmt, layer._flags())
    with_norm = Kind.NORM in kinds and treatment and is_for_torch(treatment, fmt.k)
    applies = {Kind.NORM: with_norm, Kind.CODES: with_norm or (treatment and fmt.x_code_dtype)}
    return tuple(kind.value for kind in Kind if kind in kinds and applies.get(kind, True))


def unfuse(model: nn.Module) -> None:
    """Undoes `fuse`: each layer has its own bytes again, and runs its own product."""
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise TypeError(f"model is a {kind}; it must be a module, such as a pipeline's transformer")
    check_not_on_disk(model)
    for module in model.modules():
        uninstall(module)


def fuse(model: nn.Module) -> Fusions:
    """Makes a model's quantized layers share their work, and take over the steps around them.

    Layers that get one X become one product. Gates, activations and residuals move into the
    products. Names, states and files stay as they were. Call it again after changing the model.
    """
    unfuse(model)
    planner = Planner(model)
    try:
        planner.plan(model)
    except BaseException:
        unfuse(model)
        raise
    fused, left = {}, {}
    for name, layer in model.named_modules():
        if is_quantized(layer) and (words := _in_effect(layer, planner.done[layer])):
            fused[name] = words
        elif is_quantized(layer):
            left[name] = planner.why_left(layer)
    return Fusions(fused, left)
