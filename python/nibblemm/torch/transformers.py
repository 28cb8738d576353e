"""Importing this module registers the quantization method "nibblemm" with transformers."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibblemm._files import FORMAT_VERSION, blaming, check_version
from nibblemm._format import Format, make_format, parse_key
from nibblemm.torch import _layers
from nibblemm.torch._linear import Linear, dense_matrix, is_conv1d, is_linear, quantize_matrix
from nibblemm.torch._state import state_of, weight_from

__all__ = ["NibblemmConfig"]

_METHOD = "nibblemm"


@register_quantization_config(_METHOD)
class NibblemmConfig(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`.

    `scheme` and `search` are as for `quantize_model`. The output head, tied layers, and layers that
    the model keeps in fp32 stay dense. The other arguments are for saved checkpoints: `layers`
    lists the quantized layers under their formats.
    """

    def __init__(
        self,
        scheme: _layers.Schemes | None = None,
        *,
        search: bool = False,
        layers: Mapping[str, list[str]] | None = None,
        format_version: int = FORMAT_VERSION,
        quant_method: str = _METHOD,
    ) -> None:
        check_version(format_version)
        if scheme is None and layers is None:
            raise TypeError("NibblemmConfig needs a scheme")
        if scheme is not None:
            _layers.patterns_of(scheme)
        self.quant_method, self.format_version = quant_method, format_version
        self.scheme, self.search, self.layers = scheme, search, layers


class _Arriving(nn.Module):
    """Stands where a quantized layer will, and gathers the tensors that the loader sets on it."""

    def __init__(self, fmt: Format, dense: Any, finish: Callable[[Any], None]) -> None:
        super().__init__()
        hollow = state_of(fmt, torch.empty(0, device="meta"))
        for name, tensor in hollow.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self.bias, self.dtype = dense.bias, dense.weight.dtype
        self.awaited, self.finish = set(hollow), finish

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The mark tells a loaded tensor from the filler that stands in for a missing one.
        if name in getattr(self, "awaited", ()) and getattr(value, "_is_hf_initialized", False):
            self.awaited.remove(name)
            if not self.awaited:
                self.finish(dict(self.named_parameters()))


def _finish(model: Any, name: str, fmt: Format, state: Mapping[str, Tensor]) -> None:
    with blaming(name):
        weight = weight_from(state, "")
        if weight._format.key != fmt.key:
            raise ValueError(f"it is {weight._format.key!r}, but the config says {fmt.key!r}")
    arriving = model.get_submodule(name)
    model.set_submodule(name, Linear(weight, arriving.bias, dtype=arriving.dtype))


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
            name = key.removesuffix(".weight")
            layer = model.get_submodule(name)
            dense = value[0] if isinstance(value, list) else value
            if dense.shape != layer.weight.shape:
                raise ValueError(f"{key} is {dense.shape}; the model needs {layer.weight.shape}")
            scheme, search = self.quantizer.chosen[name], self.quantizer.quantization_config.search
            weight = quantize_matrix(dense.T if is_conv1d(layer) else dense, scheme, search=search)
            _layers.replace_layer(model, name, weight)
            missing_keys.discard(key)
        return passed_on


def _refuse_disk(device_map: Any) -> None:
    if isinstance(device_map, dict) and "disk" in device_map.values():
        raise ValueError("device_map has 'disk': load first, then use accelerate.disk_offload")


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: NibblemmConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.chosen: dict[str, str] = {}

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        _refuse_disk(device_map)

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        config = self.quantization_config
        if self.pre_quantized:
            if config.layers is None:
                raise ValueError("the checkpoint's quantization_config lists no layers")
            for key, names in config.layers.items():
                for name in names:
                    _await_layer(model, name, parse_key(key))
            return
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        in_fp32 = {
            *(model._keep_in_fp32_modules or ()),
            *(model._keep_in_fp32_modules_strict or ()),
        }
        head = model.get_output_embeddings()

        def wanted(name: str, layer: nn.Module) -> bool:
            is_kept = _layers.is_within(name, in_fp32)
            return layer is not head and f"{name}.weight" not in tied and not is_kept

        self.chosen, _left = _layers.choose_layers(model, config.scheme, wanted)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        name, _dot, member = param_name.rpartition(".")
        return member == "weight" and name in self.chosen

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        name = param_name.removesuffix(".weight")
        n, k = dense_matrix(model.get_submodule(name)).shape
        return make_format(self.chosen[name], n, k).packed_bytes / (n * k)

    def get_quantize_ops(self) -> _QuantizeOp:
        return _QuantizeOp(self)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _refuse_disk(getattr(model, "hf_device_map", None))
        for name, module in model.named_modules():
            if isinstance(module, _Arriving):
                raise ValueError(f"the checkpoint lacks {name}.{min(module.awaited)}")
        adopt(model)
        return model

    def get_state_dict_and_metadata(self, model: Any, **_: Any) -> tuple[None, dict[str, str]]:
        """Called just before the config is saved: lists the layers as they are now."""
        layers = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, Linear):
                layers[module._format.key].append(name)
        model.config.quantization_config = NibblemmConfig(layers=dict(layers))
        return None, {}


def _await_layer(model: Any, saved_name: str, fmt: Format) -> None:
    # The checkpoint may be of the bare model while this one has a head, or the reverse.
    prefix = f"{model.base_model_prefix}."
    for name in (saved_name, saved_name.removeprefix(prefix), prefix + saved_name):
        try:
            dense = model.get_submodule(name)
        except AttributeError:
            continue
        if not is_linear(dense) or dense_matrix(dense).shape != (fmt.n, fmt.k):
            raise ValueError(f"{name} is {fmt.key!r} in the checkpoint, but {dense} in the model")
        finish = functools.partial(_finish, model, name, fmt)
        model.set_submodule(name, _Arriving(fmt, dense, finish))
        return


def adopt(model: Any) -> None:
    """Makes `save_pretrained` write the model's quantized layers so that they load again."""
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = _Quantizer(NibblemmConfig(layers={}))
    # Saving would undo the loader's renamings, splits and merges, which suit dense weights only.
    model._weight_conversions = []
