"""Which layers are nibblemm's, and which keep a method of vLLM's."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    ReplicatedLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.kv_cache_interface import is_quantized_kv_cache, kv_cache_uses_per_token_head_scales

from nibblemm.torch._layers import check_all_match, first_match
from nibblemm.vllm._checkpoint import EXPERTS
from nibblemm.vllm._expert_limits import formula_of, obstacle_in
from nibblemm.vllm._experts import NibblemmMoEMethod, is_interleaved
from nibblemm.vllm._method import NibblemmLinearMethod
from nibblemm.vllm._options import check_none_for_dense, dense_options


def check_options_apply(config: Any, model: Any, vllm_config: Any) -> None:
    if config.quantization:
        check_none_for_dense(vllm_config)
    if vllm_config.parallel_config.pipeline_parallel_size == 1:  # else others have layers too
        layers = (module for module in model.modules() if isinstance(module, LinearBase))
        names = [name for layer in layers for name in part_names(config, layer.prefix)]
        names += [
            n for m in model.modules() if isinstance(m, RoutedExperts) for n in _stack_names(m)
        ]
        check_all_match(dense_options(config, vllm_config)[0], names)


def part_names(config: Any, prefix: str) -> list[str]:
    """Of the layers that vLLM joins into this one. A checkpoint may hold them joined, too."""
    parent, dot, last = prefix.rpartition(".")
    known = config.checkpoint
    if prefix in known.quantized or prefix in known.refused or prefix in known.dense:
        return [prefix]
    return [parent + dot + part for part in config.packed_modules_mapping.get(last, [last])]


def _stack_names(layer: Any) -> list[str]:
    """As `quantize_model` has them."""
    first = "gate_up_proj" if layer.moe_config.is_act_and_mul else "up_proj"
    return [f"{layer.layer_name}.{first}", f"{layer.layer_name}.down_proj"]


def _is_read_directly(layer: Any, prefix: str) -> bool:
    """vLLM reads the weights of routers and classifiers. Those of latent attention it finds by
    multiplying an identity matrix, which a scheme that rounds X would distort."""
    if isinstance(layer, ReplicatedLinear) and prefix.endswith(("gate", "router", "score")):
        return True
    return prefix.endswith(("kv_b_proj", "indexer.wk", "weights_proj"))


def _stock_method(config: Any, layer: Any, prefix: str) -> Any:
    if config.stock is None:
        return None
    config.stock.packed_modules_mapping = config.packed_modules_mapping
    if hasattr(layer, "quant_config"):
        layer.quant_config = config.stock
    return config.stock.get_quant_method(layer, prefix)


def _choose_for_attention(config: Any, layer: Any, prefix: str) -> Any:
    """With no method, vLLM would pass over the checkpoint's scales, and round the cache by 1."""
    method, dtype = _stock_method(config, layer, prefix), layer.kv_cache_dtype
    needs_scales = is_quantized_kv_cache(dtype) and not kv_cache_uses_per_token_head_scales(dtype)
    scales = config.checkpoint.cache_scales
    if scales and needs_scales and not isinstance(method, BaseKVCacheMethod):
        raise ValueError(
            f"{prefix}: the KV cache is {dtype}, but vLLM cannot load this checkpoint's scales for "
            f"it, such as {scales[0]}. Pass --kv-cache-dtype with the model's dtype"
        )
    return method


def _obstacle_in_files(config: Any, layer: Any, prefix: str) -> str | None:
    checkpoint, names = config.checkpoint, config.checkpoint.experts_at(prefix)
    if reasons := {checkpoint.refused.get(name, EXPERTS) for name in names} - {EXPERTS}:
        return min(reasons)
    if any(name.startswith(f"{prefix}.") for name in checkpoint.dense):
        return "some of them dense"
    if is_interleaved(layer) and not checkpoint.has_stacks(prefix):
        return "interleaved rows"
    if checkpoint.cuts_a_group(prefix, layer.moe_config.tp_size, layer.moe_config.has_bias):
        return "a cut inside a group"
    return None


def _choose_for_experts(config: Any, layer: Any, prefix: str) -> Any:
    vllm_config, checkpoint = get_current_vllm_config(), config.checkpoint
    patterns, search = dense_options(config, vllm_config)
    schemes = [s for name in _stack_names(layer) if (s := first_match(patterns, name))]
    is_quantized = bool(checkpoint.experts_at(prefix))
    if not is_quantized and len(schemes) < 2:
        return _stock_method(config, layer, prefix)
    obstacle = obstacle_in(layer) or (is_quantized and _obstacle_in_files(config, layer, prefix))
    if obstacle:
        if is_quantized and config.stock is None:
            raise ValueError(
                f"{prefix}: nibblemm cannot run experts with {obstacle}, and vLLM has no kernel "
                "for this checkpoint"
            )
        checkpoint.refused[prefix] = obstacle
        return _stock_method(config, layer, prefix)
    formula: Any = formula_of(layer)
    return NibblemmMoEMethod(vllm_config, checkpoint, layer, formula, schemes, search)


def choose_method(config: Any, layer: Any, prefix: str) -> Any:
    """A name that is not recognized costs no accuracy: our layer takes dense values too."""
    if isinstance(layer, RoutedExperts):
        return _choose_for_experts(config, layer, prefix)
    if hasattr(layer, "kv_cache_dtype"):
        return _choose_for_attention(config, layer, prefix)
    vllm_config, checkpoint = get_current_vllm_config(), config.checkpoint
    patterns, search = dense_options(config, vllm_config)
    names = part_names(config, prefix)
    is_head = isinstance(layer, ParallelLMHead)
    if checkpoint.refused.keys() & names or not (is_head or isinstance(layer, LinearBase)):
        return _stock_method(config, layer, prefix)
    schemes = {first_match(patterns, name) for name in names}
    if len(schemes) > 1:
        raise ValueError(f"vLLM joins {' and '.join(names)}, so they need the same scheme")
    scheme = schemes.pop()
    if is_head:
        if not any(name.endswith(prefix or "lm_head") for name in checkpoint.quantized):
            return None
    elif _is_read_directly(layer, prefix) or (
        not scheme if patterns else checkpoint.dense >= {*names}
    ):
        return UnquantizedLinearMethod()
    return NibblemmLinearMethod(vllm_config, checkpoint, scheme, search)
