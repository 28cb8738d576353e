"""The quantized stacks of experts in a checkpoint, and their biases.

They go straight to their layers. The loaders of vLLM's models would transpose them, take them to be
interleaved, cut them elsewhere, or not know their names.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.models.utils import is_pp_missing_parameter

from nibblemm._weight import Weight, wrap
from nibblemm.vllm._checkpoint import RENAMED_BLOCK, Checkpoint


def without_stacks(
    tensors: Iterable[tuple[str, Tensor]], model: Any, layers: list[Any], checkpoint: Checkpoint
) -> Iterator[tuple[str, Tensor]]:
    """`layers` are our layers of experts."""
    owners = {
        name.rpartition(".")[0]: layer
        for layer in layers
        for name in checkpoint.experts_at(layer.prefix).values()
    }
    old, new = RENAMED_BLOCK
    renamed = {name.rpartition(new)[0] for name, layer in owners.items() if old in layer.prefix}
    for key, tensor in tensors:
        name, _, part = key.rpartition(".")
        if part.endswith("_proj_bias") and name in owners:
            owners[name].quant_method.receive_bias(owners[name], part == "down_proj_bias", tensor)
            continue
        if not (isinstance(tensor, Weight) and tensor._format.experts):
            block, found, rest = key.rpartition(new)
            yield block + old + rest if found and block in renamed else key, tensor
            continue
        name, part, _ = key.rsplit(".", 2)
        if (layer := owners.get(name)) is not None:
            stack = wrap(tensor._format, tensor._packed)
            layer.quant_method.receive_stack(layer, part == "down_proj", stack)
        elif not is_pp_missing_parameter(key, model):
            raise ValueError(f"{name}: vLLM's model has no layer of experts by this name")
