"""The torch ops: their schemas, and what they do on real and on fake tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibblemm import _plain
from nibblemm._dtypes import dtype_id
from nibblemm._format import Format, parse_key
from nibblemm._gate import output_cols
from nibblemm._launch import quantize_rows
from nibblemm._native import PACKED_VERSION
from nibblemm._place import Array
from nibblemm._product import RULES, Product, activation_layout, check_columns, check_rows
from nibblemm._torch.eager import multiply_tensors
from nibblemm._torch.places import TORCH_DTYPES

library = torch.library.Library("nibblemm", "DEF")
_WEIGHT = "Tensor packed, str format, int version"

# Exported programs hold these by position, so an operand of a later role goes at the end.
_LATER_OPERANDS = tuple(
    name for name, rule in RULES.items() if rule.role > RULES["row_scales"].role
)
_OPTIONS = {
    "bias": "Tensor? bias=None",
    "x_scales": "Tensor? x_scales=None",
    "out_dtype": "ScalarType? out_dtype=None",
    "config": "str? config=None",
    "flags": "int flags=0",
} | {name: f"Tensor? {name}=None" for name in _LATER_OPERANDS}
LINEAR_ARGUMENTS = ("x", "packed", "format", "version", *_OPTIONS)


def format_of(key: str, version: int) -> Format:
    if version != PACKED_VERSION:
        raise ValueError(
            f"the weight is in packed layout {version}, but this release reads {PACKED_VERSION}: "
            "export the model again"
        )
    return parse_key(key)


def _tensor(array: Array | None) -> Tensor | None:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def weight_arguments(fmt: Format, packed: Array) -> tuple[Tensor | None, str, int]:
    return _tensor(packed), fmt.key, PACKED_VERSION


def arguments_of(product: Product) -> tuple[Any, ...]:
    """Those of the op `linear`."""
    named: dict[str, Any] = {name: _tensor(array) for name, array in product.operands.items()}
    named["out_dtype"] = TORCH_DTYPES[product.out_dtype] if product.out_dtype else None
    named["config"], named["flags"] = product.config, product.flags
    options = [named.get(name) for name in _OPTIONS]
    return product.x, *weight_arguments(product.fmt, product.packed), *options


def product_of(x: Tensor, packed: Tensor, key: str, version: int, *options: Any) -> Product:
    """The inverse of `arguments_of`. torch leaves out the last ones, if they are the defaults."""
    named = dict(zip(_OPTIONS, options, strict=False))
    out_dtype = named.pop("out_dtype", None)
    config, flags = named.pop("config", None), named.pop("flags", 0)
    y_dtype = 0 if out_dtype is None else dtype_id("out_dtype", out_dtype)
    return Product(format_of(key, version), packed, x, named, y_dtype, config, flags)


def check_devices(packed: Tensor, **operands: Tensor | None) -> None:
    for name, tensor in operands.items():
        if tensor is not None and tensor.device != packed.device:
            raise ValueError(f"{name} is on {tensor.device}, but the weight is on {packed.device}")


def _linear(*arguments: Any) -> Tensor:
    return multiply_tensors(product_of(*arguments))


def _fake_linear(*arguments: Any) -> Tensor:
    fmt, packed, x, operands, out_dtype, _, flags = product = product_of(*arguments)
    check_devices(packed, x=x, **operands)
    check_columns(fmt, x, x.dtype == torch.uint8)
    for name, tensor in operands.items():
        if tensor is not None and RULES[name].follows_x:
            check_rows(product, name, tensor)
    default = x.dtype if operands.get("x_scales") is None else torch.float32
    shape = *x.shape[:-1], output_cols(fmt, flags)
    return x.new_empty(shape, dtype=TORCH_DTYPES.get(out_dtype, default))


def _dequantize(packed: Tensor, key: str, version: int, dtype: torch.dtype) -> Tensor:
    return _plain.dequantize(format_of(key, version), packed, dtype_id("dtype", dtype))


def _fake_dequantize(packed: Tensor, key: str, version: int, dtype: torch.dtype) -> Tensor:
    fmt = format_of(key, version)
    return packed.new_empty(fmt.shape, dtype=dtype)


def _quantize_activations(
    x: Tensor, packed: Tensor, key: str, version: int, pack: bool
) -> tuple[Tensor, Tensor]:
    return quantize_rows(format_of(key, version), packed, x, pack)


def _fake_quantize_activations(
    x: Tensor, packed: Tensor, key: str, version: int, pack: bool
) -> tuple[Tensor, Tensor]:
    fmt = format_of(key, version)
    dtype, cols = activation_layout(fmt, pack)
    check_devices(packed, x=x)
    check_columns(fmt, x, holds_bytes=False)
    return (
        x.new_empty((*x.shape[:-1], cols), dtype=TORCH_DTYPES[dtype]),
        x.new_empty((*x.shape[:-1], fmt.x_scale_cols), dtype=torch.float32),
    )


def declare(schema: str, real: Any, fake: Any, backward: Any = None, keep: Any = None) -> None:
    """`keep` saves what `backward` needs."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nibblemm::{name}", fake, lib=library)
    if backward:
        torch.library.register_autograd(
            f"nibblemm::{name}", backward, setup_context=keep, lib=library
        )


declare(
    f"linear(Tensor x, {_WEIGHT}, {', '.join(_OPTIONS.values())}) -> Tensor", _linear, _fake_linear
)
declare(f"dequantize({_WEIGHT}, ScalarType dtype) -> Tensor", _dequantize, _fake_dequantize)
declare(
    f"quantize_activations(Tensor x, {_WEIGHT}, bool pack) -> (Tensor, Tensor)",
    _quantize_activations,
    _fake_quantize_activations,
)
