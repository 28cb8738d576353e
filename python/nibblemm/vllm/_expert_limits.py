"""What a layer of experts asks for, and whether nibblemm can give it."""

from typing import Any

from nibblemm._gate import ACTIVATIONS
from nibblemm._mixture import Formula

_KNOWN_CLASSES = "RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts"
"""Other subclasses compute more than the mixture, or read the weights themselves."""


def formula_of(layer: Any) -> Formula | None:
    """None for one that the kernels lack."""
    name = layer.activation.value
    given = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if name in ("swigluoai", "swigluoai_uninterleave"):
        name, defaults = "silu", (7.0, 1.702, 1.0) if name == "swigluoai" else (0.0, 1.0, 0.0)
    elif given[1:] == (None, None) and (given[0] is None or name == "silu"):
        name, defaults = name.removesuffix("_no_mul"), (0.0, 1.0, 0.0)
    else:
        return None  # vLLM's kernels disagree on what these mean
    limit, alpha, beta = (
        d if g is None else float(g) for g, d in zip(given, defaults, strict=True)
    )
    on_input = bool(layer.apply_router_weight_on_input)
    return Formula(name, limit, alpha, beta, on_input) if name in ACTIVATIONS else None


def obstacle_in(layer: Any) -> str | None:
    """As the end of "nibblemm cannot run experts with ..."."""
    about, placing = layer.moe_config, layer.expert_map_manager
    ranks, kind = about.moe_parallel_config, type(layer).__name__
    exchanges = ranks.use_all2all_kernels or ranks.dp_size > 1
    unpadded = about.intermediate_size_per_partition_unpadded
    obstacles = {
        f"--moe-backend {about.moe_backend}": about.moe_backend != "auto",
        f"the activation {layer.activation.value}": formula_of(layer) is None,
        f"the class {kind}": kind not in _KNOWN_CLASSES,
        "LoRA": about.is_lora_enabled,
        "EPLB": ranks.enable_eplb,
        f"--all2all-backend {ranks.all2all_backend}": (
            exchanges and ranks.all2all_backend != "allgather_reducescatter"
        ),
        f"{placing.placement_strategy} placement": (
            ranks.use_ep and placing.placement_strategy != "linear"
        ),
        "more ranks than experts": about.num_experts < ranks.ep_size,
        "shared experts among them": placing.num_fused_shared_experts,
        "padding": about.intermediate_pad or unpadded != about.intermediate_size_per_partition,
        "activations that were quantized in training": about.qat_activation_key is not None,
    }
    return next((obstacle for obstacle, is_met in obstacles.items() if is_met), None)
