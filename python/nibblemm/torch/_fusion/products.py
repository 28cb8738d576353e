"""The products of fused layers, and what those of one X share."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from nibblemm._dtypes import dtype_id
from nibblemm._product import Product
from nibblemm._torch import dispatch
from nibblemm.torch._fusion.codes import Codes, quantize_in_torch, suits_compiler, treatment_at
from nibblemm.torch._joint import Part, own_columns
from nibblemm.torch._parameter import autocast, runs_packed


def version_of(x: Tensor) -> int:
    """Counts the writes to it, where torch does."""
    return 0 if is_dynamo_compiling() or x.is_inference() else x._version


def needs_gradient(*tensors: Tensor | None) -> bool:
    return is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


class Group:
    """Layers that get one X, during one call of their module."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.x: Tensor | None = None
        self.version = 0
        self.results: dict[Any, Any] = {}

    def results_for(self, x: Tensor) -> dict[Any, Any]:
        """What has been computed of this very tensor. A stale result is never among them."""
        version = version_of(x)
        if self.x is not x or self.version != version:
            self.x, self.version, self.results = x, version, {}
        return self.results


class Call:
    """A layer's call. `given` is the input itself, and `x` is that after autocast."""

    def __init__(self, layer: Any, weight: Any, given: Tensor, sharers: Group | None) -> None:
        x = autocast(given) if _is_any_autocast_enabled() else given
        self.layer, self.given, self.x, self.sharers = layer, given, x, sharers
        self.storage, self.bias = weight._storage, layer._parameter("bias")
        self.flags = layer._flags()

    def alone(self, flags: int = 0, residual: Tensor | None = None) -> Tensor:
        """Not for a part of a joint."""
        return self._multiply(self.storage, self.bias, flags, residual)

    def joined(self, layers: list[Any], flags: int = 0) -> Tensor:
        """For those that `fill_joint`."""
        biases, bias = [layer._parameter("bias") for layer in layers], None
        if given := [own for own in biases if own is not None]:
            pairs = zip(biases, [layer.out_features for layer in layers], strict=True)
            bias = torch.cat([given[0].new_zeros(n) if own is None else own for own, n in pairs])
        return self._multiply(self.storage.joint, bias, flags, None)

    def fill_joint(self, layers: list[Any]) -> bool:
        """Whether their weights are still all the rows of this layer's joint, and run alike."""
        if type(self.storage) is not Part:
            return False
        joint, start = self.storage.joint, 0
        for layer in layers:
            weight = layer._parameter("weight")
            if not runs_packed(weight) or type(part := weight._storage) is not Part:
                return False
            if part.joint is not joint or part.start != start:
                return False
            if layer.kernel_config is not None or layer._flags() != self.flags:
                return False
            start += part.format.n
        return start == joint.format.n

    def columns(self, group: Group) -> Tensor | None:
        """This layer's share of the group's one product, which the first to be called runs."""
        results, part = group.results_for(self.given), self.storage
        key = part.start, self.x.dtype, is_grad_enabled()
        if key not in results:
            if not self.fill_joint(group.layers):
                return None
            y, start = self.joined(group.layers), 0
            for layer in group.layers:
                results[start, key[1], key[2]] = y
                start += layer.out_features
        return own_columns(results.pop(key), part.start, part.format.n)

    def _multiply(
        self, weight: Any, bias: Tensor | None, flags: int, residual: Tensor | None
    ) -> Tensor:
        x, operands, out_dtype = self.x, {"bias": bias, "residual": residual}, 0
        may_code = self.sharers is not None or is_dynamo_compiling()
        if may_code and not needs_gradient(x, bias) and (codes := self._codes(weight)) is not None:
            out_dtype = dtype_id("x", x.dtype)
            x, operands["x_scales"] = codes
        how = out_dtype, self.layer.kernel_config, self.flags | flags
        return dispatch.linear(Product(weight.format, weight.values, x, operands, *how))

    def _codes(self, weight: Any) -> Codes | None:
        """None if the product had best quantize X itself."""
        fmt, x = weight.format, self.x
        if not (self.layer.follows_norm or self.sharers):
            return None
        if (treatment := treatment_at(fmt, self.flags, x)) is None:
            return None
        results = self.sharers.results_for(self.given) if self.sharers else {}
        if (key := (x.dtype, *treatment)) not in results:
            if self.layer.follows_norm and suits_compiler(treatment, x):
                results[key] = quantize_in_torch(x, treatment)
            elif self.sharers and treatment.dtype == fmt.x_code_dtype:
                results[key] = dispatch.quantize_activations(fmt, weight.values, x, False)
        return results.get(key)
