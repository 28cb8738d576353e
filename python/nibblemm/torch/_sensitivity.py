"""How much a model's output suffers from an error in each of its modules."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm.torch._blocks import main_tensor
from nibblemm.torch._lockstep import Arguments
from nibblemm.torch._samples import call_with


def _probe(output: Any, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """An output, and a random direction whose covariance is the curvature of its error: that of
    the KL divergence for logits, and else that of the squared error."""
    logits = getattr(output, "logits", None)
    tensor = main_tensor(output) if logits is None else logits
    if tensor is None or not tensor.requires_grad:
        raise ValueError("the model's first output has no gradient with respect to its layers")
    noise = torch.randn(tensor.shape, generator=generator).to(tensor.device)
    if logits is None or logits.shape[-1] == 1:
        return tensor, noise
    chances = logits.detach().float().softmax(-1)
    noise *= chances.sqrt()
    return tensor, noise - chances * noise.sum(-1, keepdim=True)


def sensitivities(
    model: nn.Module, modules: Iterable[str], batches: Iterable[Arguments]
) -> dict[str, float]:
    """To second order, the output's error for each unit of a module's relative squared error."""
    found = dict.fromkeys(modules, 0.0)
    anchor = torch.zeros((), requires_grad=True)  # its gradient passes all, and trains nothing

    def add(name: str, squares: Tensor, gradient: Tensor) -> None:
        found[name] += float((gradient.float().square().mean(-1) * squares).sum())

    def tap(name: str, _module: nn.Module, _args: Any, y: Tensor) -> Tensor:
        y = y + anchor
        y.register_hook(functools.partial(add, name, y.detach().float().square().sum(-1)))
        return y

    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for name in found:
            hook = functools.partial(tap, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        for batch in batches:
            output, direction = _probe(call_with(model, batch)(), generator)
            torch.autograd.grad(output, anchor, direction.to(output.dtype), allow_unused=True)
    return found
