"""What torch is tracing for."""

import torch


def is_exporting() -> bool:
    """Dynamo runs this, and does not trace it: in torch 2.11 it would always find it true."""
    return torch.compiler.is_exporting()


# What `assume_constant_result` does, without the second that it takes to import Dynamo.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
