"""Importing this module registers the quantization method "nibblemm" with transformers."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibblemm._format import make_format
from nibblemm.torch import _layers, _loading
from nibblemm.torch._conversions import forget_added_steps, makes_stacks, with_stacks_on_cpu
from nibblemm.torch._dense import is_stack, key_at, module_at, place_of, quantized_shape
from nibblemm.torch._description import METHOD
from nibblemm.torch._saved_names import renamed
from nibblemm.torch._scaled_activation import (
    check_scales_arrived,
    find_activation,
    scale_activation,
)

__all__ = ["NibblemmConfig"]


@register_quantization_config(METHOD)
class NibblemmConfig(_loading.Settings, QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`.

    `scheme` and `search` are as for `quantize_model`. The output head, routers, tied layers, and
    layers that the model keeps in fp32 stay dense. The other arguments are for saved checkpoints:
    `layers` lists the quantized layers and stacks under their formats.
    """


def usual_filter(model: Any) -> _layers.Filter:
    """Spares the head, tied layers, and those that the model keeps in fp32."""
    tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
    in_fp32 = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    head = model.get_output_embeddings()

    def wanted(name: str, layer: nn.Module) -> bool:
        is_kept = _layers.is_within(name, in_fp32)
        return layer is not head and key_at(model, name) not in tied and not is_kept

    return wanted


class _QuantizeOp(ConversionOps):
    def __init__(self, quantizer: "_Quantizer") -> None:
        self.quantizer = quantizer

    def convert(
        self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Any]:
        passed_on = {}
        for key, value in input_dict.items():
            if not self.quantizer.param_needs_quantization(model, key):
                passed_on[key] = value
                continue
            name = place_of(key)
            dense = value[0] if isinstance(value, list) else value
            scheme, search = self.quantizer.chosen[name], self.quantizer.quantization_config.search
            _loading.quantize_layer(
                model, name, dense, scheme, search, self.quantizer.device_of(key)
            )
            missing_keys.discard(key)
        return passed_on


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: NibblemmConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.chosen: dict[str, str] = {}
        self.stacks: list[str] = []
        self.untied: dict[str, str] = {}
        self.device_map: Any = None

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        _loading.refuse_disk(device_map)
        self.device_map = device_map  # it is called again once "auto" has become a map

    def device_of(self, key: str) -> Any:
        return get_device(self.device_map, key) if isinstance(self.device_map, dict) else None

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if self.pre_quantized:
            self._await_layers(model)
            return
        self.chosen = _loading.choose(model, self.quantization_config, usual_filter(model))
        self.stacks = [place for place in self.chosen if is_stack(model, place)]

    def _await_layers(self, model: Any) -> None:
        plan = model._get_dtype_plan(model.config.dtype)
        # The checkpoint may be of the bare model while this one has a head, or the reverse.
        prefix = f"{model.base_model_prefix}."
        for saved, fmt in self.quantization_config.saved_layers().items():
            for name in (saved, saved.removeprefix(prefix), prefix + saved):
                kept = (d for glob, d in plan.items() if re.search(glob.replace("*", ".*"), name))
                if _loading.await_layer(model, name, fmt, next(kept, None)):
                    break
        for saved, width in getattr(self.quantization_config, "scaled_activations", {}).items():
            if act := find_activation(model, saved):
                scale_activation(
                    model, act, torch.empty(width, dtype=model.config.dtype, device="meta")
                )
        # Each quantized weight is in the file, whatever the config ties it to.
        ties = model.all_tied_weights_keys.items()
        self.untied = dict(tie for tie in ties if any(_is_awaited(model, key) for key in tie))
        model.all_tied_weights_keys = dict(tie for tie in ties if tie[0] not in self.untied)

    def update_weight_conversions(self, weight_conversions: list[Any], *rest: Any) -> list[Any]:
        """A stack's label goes to the `weight` of its stand-in, and its members go unconverted.
        `rest` is the model, which transformers 5.17 does not pass."""
        if not self.pre_quantized:
            steps = super().update_weight_conversions(weight_conversions, *rest)
            return with_stacks_on_cpu(steps, self.stacks)
        saved = self.quantization_config.saved_layers()
        places = [place for place, fmt in saved.items() if fmt.experts]
        kept = [step for step in weight_conversions if not (places and makes_stacks(step))]
        steps = super().update_weight_conversions(kept, *rest)
        # Some models' renamings spoil a name that is right already. They note each use.
        renamings = copy.deepcopy([step for step in steps if isinstance(step, WeightRenaming)])
        return steps + [
            WeightRenaming(f"^{re.escape(renamed(place, renamings))}$", f"{place}.weight")
            for place in places
        ]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return place_of(param_name) in self.chosen

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        n, k = (quantized_shape(model, param_name) or ())[-2:]
        return make_format(self.chosen[place_of(param_name)], n, k).packed_bytes / (n * k)

    def get_quantize_ops(self) -> _QuantizeOp:
        return _QuantizeOp(self)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _loading.refuse_disk(getattr(model, "hf_device_map", None))
        _loading.check_arrived(model)
        check_scales_arrived(model)
        forget_added_steps(model)
        model.all_tied_weights_keys |= _loading.tie_equal_weights(model, self.untied)
        return model


def _is_awaited(model: nn.Module, key: str) -> bool:
    return isinstance(module_at(model, place_of(key)), _loading.Arriving)
