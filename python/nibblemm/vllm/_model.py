"""What concerns a whole model: its stream of tensors, and the work once it is loaded."""

import functools
import hashlib
import time
from bisect import bisect
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationMode
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from nibblemm._native import PACKED_VERSION
from nibblemm._quantize_x import quantize_x_flags, refusal_of
from nibblemm.vllm._base import NibblemmMethod
from nibblemm.vllm._choice import check_options_apply, part_names
from nibblemm.vllm._expert_biases import order_bias
from nibblemm.vllm._experts import NibblemmMoEMethod
from nibblemm.vllm._gates import fuse_gates
from nibblemm.vllm._method import NibblemmLinearMethod
from nibblemm.vllm._options import given_options, product_options
from nibblemm.vllm._products import prepare_products, quantize_x_of
from nibblemm.vllm._saved_stacks import without_stacks
from nibblemm.vllm._stock import METHOD
from nibblemm.vllm._version import fitting, logger

_SLAB_BYTES, _ALIGNMENT = 1 << 29, 512
_MOST_UNBATCHED_ROWS = 1 << 17
"""An image's patches, and the context under latent attention, may outnumber a batch's tokens."""


@functools.cache
def watch_new_models() -> None:
    """vLLM shows a quantization method its layers, but never the model or the checkpoint."""
    create = BaseModelLoader.create_model

    @functools.wraps(create)
    def create_model(
        loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        model = create(loader, vllm_config, model_config, *args, **kwargs)
        configs = (m.quant_config for m in model.modules() if hasattr(m, "quant_config"))
        ours = (c for c in configs if hasattr(c, "get_name") and c.get_name() == METHOD)
        if (config := next(ours, None)) is not None:
            with fitting():
                if model_config.runner_type != "draft":  # the options are meant for its target
                    check_options_apply(config, model, vllm_config)
                _attach(model, config, vllm_config, model_config.runner_type == "draft")
            if isinstance(loader, DummyModelLoader):
                loader.load_weights = functools.partial(_load_random, loader.load_weights)
        return model

    BaseModelLoader.create_model = create_model


def _attach(model: Any, config: Any, vllm_config: Any, is_draft: bool) -> None:
    device, dtype = torch.empty(0).device, torch.get_default_dtype()
    load, finish = model.load_weights, getattr(model, "process_weights_after_loading", None)
    experts = _our_layers(model, NibblemmMoEMethod)

    def load_weights(weights: Any, *args: Any, **kwargs: Any) -> Any:
        decoded = config.checkpoint.decode(weights, device, dtype)
        return load(without_stacks(decoded, model, experts, config.checkpoint), *args, **kwargs)

    @functools.cache  # a reload changes no format
    def get_ready() -> None:
        with fitting():
            _get_ready(model, config, vllm_config, dtype)

    def process_weights_after_loading() -> None:
        _check_finished(model, config)
        if not is_draft:
            _check_quantize_x_applies(model, vllm_config)
        for layer in experts:
            order_bias(layer, layer.quant_method.intake)
        if finish:
            finish()
        get_ready()

    model.load_weights = load_weights
    model.process_weights_after_loading = process_weights_after_loading


def _load_random(load: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Ours come last, since vLLM would fill them with bytes that make no valid scales."""
    load(model, *args, **kwargs)
    for layer in _our_layers(model):
        layer.quant_method.randomize(layer)


def _our_layers(model: Any, kind: type = NibblemmMethod) -> list[Any]:
    methods = ((module, vars(module).get("quant_method")) for module in model.modules())
    return [layer for layer, method in methods if isinstance(method, kind)]


def _check_finished(model: Any, config: Any) -> None:
    """A layer takes its tensors only once all have come, and else would keep its old values."""
    unfinished = config.checkpoint.take_unfinished()
    for layer in _our_layers(model):
        if pieces := layer.quant_method.intake.pieces:
            unfinished.append(layer.prefix)
            pieces.clear()
    if unfinished:
        raise ValueError(f"{unfinished[0]}: only some of its tensors came, and it needs them all")


def _check_quantize_x_applies(model: Any, vllm_config: Any) -> None:
    flags = quantize_x_flags(given_options(vllm_config).get("quantize_x"))
    formats = (fmt for layer in _our_layers(model) for fmt in layer.quant_method.formats)
    refusals = [refusal_of(fmt, flags) for fmt in formats] if flags else []
    if refusals and all(refusals) and vllm_config.parallel_config.pipeline_parallel_size == 1:
        raise ValueError(refusals[0])


def _get_ready(model: Any, config: Any, vllm_config: Any, dtype: torch.dtype) -> None:
    kinds = LinearBase, ParallelLMHead, RoutedExperts
    layers = [module for module in model.modules() if isinstance(module, kinds)]
    ours = _our_layers(model)
    if vllm_config.lora_config is None:  # an adapter adds to the product before its gate
        fuse_gates(model)
    _key_compiled_code(ours)
    if not vllm_config.model_config.enable_sleep_mode:  # its pool frees nothing while we load
        _share_allocations([part for layer in ours for part in layer.quant_method.parts(layer)])
    if ours and vllm_config.offload_config.uva.cpu_offload_gb:
        logger.warning("--cpu-offload-gb moves none of nibblemm's layers off the GPU")
    max_m, about = vllm_config.scheduler_config.max_num_batched_tokens, vllm_config.model_config
    if about.is_multimodal_model or about.use_mla:
        max_m = max(max_m, _MOST_UNBATCHED_ROWS)
    started = time.perf_counter()
    linear = _our_layers(model, NibblemmLinearMethod)
    prepare_products(
        [(w, m.quant_method.gate) for m in linear for w in m.quant_method.weights(m)],
        max_m,
        dtype,
        product_options(config.checkpoint.config, vllm_config),
        vllm_config.compilation_config.mode != CompilationMode.NONE,
    )
    for layer in _our_layers(model, NibblemmMoEMethod):
        layer.quant_method.prepare(layer)
    if get_tensor_model_parallel_rank() == 0:
        counts = Counter(sorted(_runner(layer, config) for layer in layers))
        logger.info(
            "nibblemm: kernels ready in %.1f s. Layers: %s",
            time.perf_counter() - started,
            "; ".join(f"{count} {runner}" for runner, count in counts.most_common()),
        )


def _share_allocations(parameters: list[Tensor]) -> None:
    """While vLLM loads, torch rounds each allocation up to 2 MiB and leaves the rest unused. Our
    scales lie with the codes, and take most weights just past such a size."""
    while parameters:
        ends = list(accumulate(-(-len(p) // _ALIGNMENT) * _ALIGNMENT for p in parameters))
        count = min(bisect(ends, _SLAB_BYTES) + 1, len(ends))
        slab = parameters[0].new_empty(ends[count - 1])
        for parameter, start in zip(parameters[:count], [0, *ends], strict=False):
            parameter.data = slab[start : start + len(parameter)].copy_(parameter)
        parameters = parameters[count:]
        torch.cuda.empty_cache()


def _gathers(layer: Any) -> bool:
    return getattr(layer, "gathered_columns", None) is not None


def _key_compiled_code(layers: list[Any]) -> None:
    """vLLM keeps compiled code under a key of its configs, but the code holds our formats, and
    those come from the tensors."""
    methods = [layer.quant_method for layer in layers]
    facts = [
        (layer.prefix, _gathers(layer), [fmt.key for fmt in m.formats], m.options, m.gate)
        for layer, m in zip(layers, methods, strict=True)
    ]
    for config in {id(m.vllm_config): m.vllm_config for m in methods}.values():
        text = repr((config.additional_config, PACKED_VERSION, facts))
        digest = hashlib.sha256(text.encode()).hexdigest()
        config.additional_config = config.additional_config | {f"{METHOD}_formats": digest}


def _runner(layer: Any, config: Any) -> str:
    method = layer.quant_method
    if isinstance(method, NibblemmMethod):
        schemes = " and ".join(dict.fromkeys(fmt.scheme for fmt in method.formats))
        if quantize_x := quantize_x_of(method.formats, method.options):
            schemes += f" with {quantize_x} X from {method.options.min_rows} rows"
        return f"of experts in {schemes}" if isinstance(layer, RoutedExperts) else f"in {schemes}"
    name, refused = type(method).__name__, config.checkpoint.refused
    if isinstance(layer, RoutedExperts):
        runner = "of dense experts" if "Unquantized" in name else f"of experts by vLLM's {name}"
        return f"{runner} ({reason})" if (reason := refused.get(layer.layer_name)) else runner
    if "Unquantized" in name:
        return "dense"
    reasons = filter(None, map(refused.get, part_names(config, layer.prefix)))
    return f"by vLLM's {name} ({next(reasons, 'asked for')})"
