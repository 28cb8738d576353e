"""The activation and the gate in torch's own ops, which autograd can follow."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from nibblemm._gate import ACTIVATIONS, GATED


def apply_gate(
    sums: Tensor, flags: int, limit: float = 0, alpha: float = 1, beta: float = 0
) -> Tensor:
    gate, up = sums.chunk(2, -1) if flags & GATED else (sums, sums)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if flags & ACTIVATIONS["silu"]:
        gate = gate * torch.sigmoid(alpha * gate)
    elif flags & ACTIVATIONS["relu"]:
        gate = gate.relu()
    elif flags & ACTIVATIONS["relu2"]:
        gate = gate.relu().square()
    elif flags & ACTIVATIONS["gelu"]:
        gate = functional.gelu(gate)
    elif flags & ACTIVATIONS["gelu_tanh"]:
        gate = functional.gelu(gate, approximate="tanh")
    return gate * (up + beta) if flags & GATED else gate


def refuse_gradient(*_: Any) -> NoReturn:
    """The backward pass of an op that applied the gate itself, and so kept no sums."""
    raise NotImplementedError("this product was traced with no gradient; trace it with one")
