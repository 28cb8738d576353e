"""The quantized layer."""

from typing import Any

import torch
from torch import Tensor, nn

from nibblemm._native import OVERLAP
from nibblemm._quantize import fit_table, quantize
from nibblemm._weight import Weight, check_weight
from nibblemm.torch._dense import dense_matrix, is_conv1d, is_linear
from nibblemm.torch._fusion.scope import run_layer
from nibblemm.torch._holder import Holder, holds_quantized
from nibblemm.torch._parameter import (
    format_of,
    parameter_of,
    product,
    storage_of,
    tensor_of,
)


def quantize_matrix(dense: Tensor, scheme: str, **options: Any) -> Weight:
    """`quantize`, fitting a table where the scheme needs one and the options have none."""
    if str(scheme).lower().startswith("lut") and options.get("table") is None and not dense.is_meta:
        shared = {name: value for name, value in options.items() if name != "table"}
        options["table"] = fit_table(dense, scheme, **shared)
    return quantize(dense, scheme, **options)


class Linear(Holder, nn.Linear):
    """`torch.nn.Linear` with a quantized weight.

    weight: is copied, unless it is another layer's parameter, which ties the two.
    dtype: of `weight` as a tensor, if there is no bias. Outputs have the dtype of the input.
    kernel_config: a name from `nibblemm.configs`, in place of the library's choice.
    """

    overlap = False
    """See `overlap_launches`."""
    is_fused = False
    """See `fuse`."""
    follows_norm = False
    """Whether `fuse` found that its input is a norm's result."""
    replaces_conv1d = False
    """Whether the dense layer in its place holds its weight as [K, N]."""
    _is_hf_initialized = True
    _weight_names = ("weight",)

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
        if weight._format.experts:
            raise ValueError(f"weight is a stack of {weight._format.experts}; it must be [N, K]")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has the shape {tuple(bias.shape)}; N is {weight.shape[0]}")
        if not isinstance(weight, nn.Parameter):
            dtype = dtype or getattr(weight, "dtype", torch.get_default_dtype())
            shared = storage_of(weight, dtype if bias is None else bias.dtype)
            own = shared.moved(shared.values.device, shared.dtype)
            weight = nn.Parameter(tensor_of(own), requires_grad=False)  # type: ignore[assignment]
        self.weight = weight  # type: ignore[assignment]
        self.out_features, self.in_features = weight.shape
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias))  # type: ignore[arg-type]
        self.kernel_config = kernel_config

    @classmethod
    def from_dense(cls, layer: nn.Module, scheme: str, **options: Any) -> "Linear":
        """Quantizes an `nn.Linear` or transformers' `Conv1D`, and shares its bias.

        The options are those of `nibblemm.quantize`. A `lut` scheme with no table gets one fitted.
        """
        if is_quantized(layer) or not is_linear(layer):
            raise TypeError(f"layer is a {type(layer).__name__}; it must be a dense linear layer")
        return cls._standing_for(layer, quantize_matrix(dense_matrix(layer), scheme, **options))

    @classmethod
    def _standing_for(cls, dense: Any, weight: Any) -> "Linear":
        """It takes over the bytes of `weight`."""
        if not isinstance(weight, nn.Parameter):
            weight = parameter_of(weight, dense.weight.dtype)
        layer = cls(weight, dense.bias)
        layer.replaces_conv1d = is_conv1d(dense) or getattr(dense, "replaces_conv1d", False)
        return layer.train(dense.training)

    @property
    def packed(self) -> Tensor:
        """The bytes that products read; a copy of them where `fuse` has joined the layer."""
        return self.weight._packed  # type: ignore[attr-defined]

    def forward(self, input: Tensor) -> Tensor:
        if self.is_fused:
            return run_layer(self, input)
        return self._multiply(input, self._parameter("bias"))

    def _parameter(self, name: str) -> Any:
        # Looking a parameter up as an attribute costs a microsecond, for the miss that comes first.
        parameters = self._parameters
        return parameters[name] if name in parameters else getattr(self, name)

    def _flags(self) -> int:
        flags = Holder._flags(self) if self.input_flags else 0
        return flags | OVERLAP if self.overlap else flags

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return product(x, self._parameter("weight"), bias, self.kernel_config, self._flags())

    def extra_repr(self) -> str:
        fmt = format_of(self._parameters.get("weight"))
        return f"{super().extra_repr()}, scheme={fmt and fmt.scheme}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        parameters = state["_parameters"]
        if "packed" in parameters:  # a pickle from release 0.1.0
            bias, dtype = parameters["bias"], state.pop("_dtype")
            weight = parameter_of(parameters["packed"], dtype if bias is None else bias.dtype)
            state["_parameters"] = {"weight": weight, "bias": bias}
        super().__setstate__(state)


def is_quantized(module: nn.Module) -> bool:
    return isinstance(module, Linear) and holds_quantized(module)


def overlap_launches(model: nn.Module, enabled: bool = True) -> None:
    """Lets each quantized layer of `model` start, and fetch its weight, before the stream's
    previous kernel ends. It acts from Hopper on."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.overlap = enabled
