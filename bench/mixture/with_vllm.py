"""vLLM's whole layer of experts, as it builds one for a compressed-tensors W4A16 checkpoint."""

import json
from typing import Any

import torch
from serving import quantization_config  # it also sets vLLM's environment, so vLLM comes later
from torch import Tensor

from mixture.problem import LAYER, Batch, Call, Contender, Layer, Routing, packed_codes


def empty_experts(layer: Layer) -> Any:
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization import get_quantization_config

    settings = quantization_config("w4a16")
    settings["config_groups"]["all"]["weights"]["group_size"] = layer.group
    with layer.device:
        return FusedMoEFactory(
            *layer.model,
            params_dtype=torch.bfloat16,
            quant_config=get_quantization_config(settings["quant_method"]).from_config(settings),
            prefix="experts",
            # Given these, it needs no process group.
            tp_size=1,
            dp_size=1,
            pcp_size=1,
        ).routed_experts


def compile_only_for(kernels: Any, rows: int) -> None:
    """Humming compiles the whole of a table from row counts to configs, which takes minutes.

    Each launch also looks up the entry for one row.
    """
    for name in ("w13_tuning_config", "w2_tuning_config"):
        if table := getattr(kernels, name, None):
            needed = [entry for entry in table if entry[0] < 1 or entry[0] < rows <= entry[1]]
            setattr(kernels, f"{name}_str", json.dumps(needed))


def contenders(layer: Layer, backend: str = "auto") -> list[Contender]:
    from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker import workspace

    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(layer.device)
    stacks, config = layer.distinct(), VllmConfig(kernel_config=KernelConfig(moe_backend=backend))
    with set_current_vllm_config(config):
        experts = empty_experts(layer)
        for name, stack in zip(("w13", "w2"), stacks, strict=True):
            words = packed_codes(stack).view(torch.int32)
            getattr(experts, f"{name}_weight_packed").copy_(words[layer.turns])
            getattr(experts, f"{name}_weight_scale").copy_(stack.scales()[layer.turns])
        experts.quant_method.process_weights_after_loading(experts)
    config.compilation_config.static_forward_context.clear()  # or it would keep the weights alive
    kernels = experts.quant_method.moe_kernel.fused_experts

    def bind(batch: Batch, routing: Routing) -> Call:
        compile_only_for(kernels, len(batch.rows))

        def whole() -> Tensor:
            with set_forward_context(None, config):
                return experts.forward_modular(batch.x, routing.weights, routing.ids)

        return Call(whole, whole)

    return [Contender(LAYER, stacks, bind, type(kernels).__name__)]
