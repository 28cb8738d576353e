"""The quantized layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm import _ops
from nibblemm._format import Format
from nibblemm._linear import linear
from nibblemm._native import OVERLAP
from nibblemm._quantize import fit_table, quantize
from nibblemm._weight import Weight, check_weight, wrap
from nibblemm.torch._offload import teach_to_pack
from nibblemm.torch._state import WholeWeights, state_of, weight_from


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is the linear layer of transformers' GPT-2, which holds its weight as [K, N]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def dense_matrix(layer: Any) -> Tensor:
    """The [N, K] weight of a dense layer."""
    return layer.weight.T if is_conv1d(layer) else layer.weight


def quantize_matrix(dense: Tensor, scheme: str, **options: Any) -> Weight:
    """`quantize`, fitting a table where the scheme needs one and the options have none."""
    if str(scheme).lower().startswith("lut") and options.get("table") is None and not dense.is_meta:
        shared = {name: value for name, value in options.items() if name != "table"}
        options["table"] = fit_table(dense, scheme, **shared)
    return quantize(dense, scheme, **options)


class LayerWeight(Weight):
    """A layer's Weight, with what model code expects of `layer.weight`."""

    requires_grad = False
    _is_hf_initialized = True  # transformers leaves it alone

    def __init__(self, fmt: Format, packed: Tensor, dtype: torch.dtype) -> None:
        self._format, self._packed, self.dtype = fmt, packed, dtype

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Having this method also keeps torch's transformer layers off their dense fast path.
        if function is not nn.functional.linear:
            return NotImplemented
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        return linear(named["input"], named["weight"], named.get("bias"))


class Linear(nn.Linear):
    """`torch.nn.Linear` with a quantized weight. X and the bias get gradients.

    dtype: what `weight.dtype` reports, if there is no bias. Outputs have the dtype of the input.
    kernel_config: a name from `nibblemm.configs`, in place of the library's choice.
    """

    packed: nn.Parameter
    overlap = False
    """See `overlap_launches`."""
    _is_hf_initialized = True

    def __init__(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        kernel_config: str | None = None,
    ) -> None:
        nn.Module.__init__(self)
        check_weight("weight", weight)
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has the shape {tuple(bias.shape)}; N is {weight.shape[0]}")
        self._hold(weight)
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias))  # type: ignore[arg-type]
        self._dtype = dtype or torch.get_default_dtype()
        self.kernel_config = kernel_config

    @classmethod
    def from_dense(cls, layer: nn.Module, scheme: str, **options: Any) -> "Linear":
        """Quantizes an `nn.Linear` or transformers' `Conv1D`, and shares its bias.

        The options are those of `nibblemm.quantize`. A `lut` scheme with no table gets one fitted.
        """
        if isinstance(layer, Linear) or not is_linear(layer):
            raise TypeError(f"layer is a {type(layer).__name__}; it must be a dense linear layer")
        dense = dense_matrix(layer)
        weight = quantize_matrix(dense, scheme, **options)
        return cls(weight, layer.bias, dtype=dense.dtype).train(layer.training)  # type: ignore[arg-type]

    def _hold(self, weight: Weight) -> None:
        # A parameter, which every kind of offloading moves; of bytes, which no cast touches.
        packed = weight._packed
        if not isinstance(packed, nn.Parameter):
            tensor = packed if isinstance(packed, Tensor) else torch.from_numpy(packed)
            packed = nn.Parameter(tensor, requires_grad=False)
        self.packed = packed
        self._format = weight._format
        self.out_features, self.in_features = weight.shape

    @property
    def weight(self) -> LayerWeight:  # type: ignore[override]
        dtype = self._dtype if self.bias is None else self.bias.dtype
        return LayerWeight(self._format, self.packed, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input, self._parameter("bias"))

    def _parameter(self, name: str) -> Any:
        # Looking a parameter up as an attribute costs a microsecond, for the miss that comes first.
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if torch._C._is_any_autocast_enabled():
            kind = "cuda" if x.is_cuda else "cpu"
            if torch.is_autocast_enabled(kind):
                x = x.to(torch.get_autocast_dtype(kind))
        packed = self._parameter("packed")
        flags = OVERLAP if self.overlap else 0
        return _ops.linear(self._format, packed, x, bias, None, 0, self.kernel_config, flags)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self._format.scheme}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype

        def keeping_bytes(tensor: Tensor) -> Tensor:  # Module.type() casts integers too
            if (
                tensor.dtype == torch.uint8
                and (cast := fn(tensor.new_empty(0))).dtype != torch.uint8
            ):
                return tensor.to(cast.device)
            return fn(tensor)

        return super()._apply(keeping_bytes, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook":
            teach_to_pack(value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_parameters"] = self._parameters | {"packed": wrap(self._format, self.packed)}
        del state["_format"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(state["_parameters"]["packed"])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}packed"]
        if isinstance(destination, WholeWeights):
            destination[f"{prefix}weight"] = self.weight
        else:
            for name, tensor in state_of(self._format, self.packed).items():
                destination[prefix + name] = tensor

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        key, used = f"{prefix}weight", self._format
        assign = metadata.get("assign_to_params_buffers", False)
        if key not in state:
            missing.append(key)
        else:
            try:
                used = self._load_weight(state, prefix, assign)
            except (TypeError, ValueError) as error:
                errors.append(f"{key}: {error}")
        ours = {key, *(prefix + name for name in used.members)} if key in state else set()
        others = {name: value for name, value in state.items() if name not in ours}
        if f"{prefix}packed" in others:
            unexpected.append(f"{prefix}packed")
        others[f"{prefix}packed"] = self.packed  # loaded already
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)

    def _load_weight(self, state: dict[str, Any], prefix: str, assign: bool) -> Format:
        if self.packed.is_meta and not assign:
            raise ValueError("the layer is on the meta device: pass assign=True")
        weight = state[f"{prefix}weight"]
        if not isinstance(weight, Weight):
            weight = weight_from(state, prefix, None if assign else self.packed.device)
        if (weight.scheme, weight.shape) != (self._format.scheme, self.weight.shape):
            raise ValueError(f"it is {weight._format.key!r}, but the layer is {self._format.key!r}")
        if assign:
            self._hold(weight)
        elif weight.nbytes == self.weight.nbytes:
            self.packed.copy_(weight._packed)  # at the address that captured graphs know
            self._format = weight._format
        else:
            self._hold(weight.to(self.packed.device))
        return weight._format


def overlap_launches(model: nn.Module, enabled: bool = True) -> None:
    """Lets each quantized layer of `model` start, and fetch its weight, before the stream's
    previous kernel ends. It acts from Hopper on."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.overlap = enabled
