"""The operands that every library gets, and the check of a result. Plain torch computes both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import nibblemm as nm

GROUP = 128
PROBES = 32
ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Scheme:
    name: str  # nibblemm's
    weights: str
    activations: str
    grouped: bool = False
    fast_accumulation: bool = False
    blocked: bool = False  # a scale for each square block of W, and for each group of X
    sparse: bool = False


SCHEMES = {
    "bf16": Scheme("bf16", "bf16", "bf16"),
    "w4a4": Scheme("w4a4", "int4", "int4"),
    "w4a8": Scheme("w4a8", "int4", "int8"),
    "w4a16-g128": Scheme("w4a16-g128", "int4", "bf16", grouped=True),
    "nf4-g128": Scheme("nf4-g128", "nf4", "bf16", grouped=True),
    "w8a8": Scheme("w8a8", "int8", "int8"),
    "fp8": Scheme("fp8", "e4m3", "e4m3"),
    "fp8-fast": Scheme("fp8", "e4m3", "e4m3", fast_accumulation=True),
    "fp8-b128": Scheme("fp8-b128", "e4m3", "e4m3", blocked=True),
    "w8a8-s24": Scheme("w8a8-s24", "int8", "int8", sparse=True),
    "fp8-s24": Scheme("fp8-s24", "e4m3", "e4m3", sparse=True),
    "fp8-s24-fast": Scheme("fp8-s24", "e4m3", "e4m3", fast_accumulation=True, sparse=True),
}


class Unsupported(Exception):
    """The library does not serve this problem."""


@dataclass
class Matrix:
    """Integer codes are signed, in int8; nf4's are uint8. bf16 holds each scale exactly."""

    kind: str
    codes: Tensor
    scales: Tensor  # float32 [rows or blocks of rows, groups]

    def unsigned(self) -> Tensor:
        offset = {"int4": 8, "int8": 128}.get(self.kind, 0)
        return self.codes.view(torch.uint8) + offset

    def padded(self, more: int) -> "Matrix":
        """With more rows, of zeros."""
        codes = pad(self.codes.view(torch.uint8), (0, 0, 0, more)).view(self.codes.dtype)
        return Matrix(self.kind, codes, pad(self.scales, (0, 0, 0, more)))


@dataclass
class Product:
    """`bind(x)` gives the call to time, which takes a copy of `weight`."""

    weight: Any
    weight_bytes: int
    bind: Callable[[Matrix], Callable[[Any], Tensor]]
    finish: Callable[[Tensor, Matrix], Tensor] = lambda y, x: y  # not timed
    has_short_sum: bool = False  # it adds the parts of a split K in bf16, or fp8 in the tensor core


def nf4_table(device: torch.device) -> Tensor:
    codes = np.arange(16, dtype=np.uint8)[None]
    values = nm.Weight.from_codes(codes, np.ones(1, np.float32), "nf4").dequantize()
    return torch.tensor(values[0], device=device)


def nibble_pairs(low: Tensor, high: Tensor) -> Tensor:
    return low | high << 4


def prune(dense: Tensor) -> Tensor:
    """Drops one of each two neighbours at random, which is 2:4 and needs no sort."""
    rows, k = dense.shape
    columns = torch.arange(k, device=dense.device)
    coins = torch.randint(2, (rows, k // 2 + 1), dtype=torch.int8, device=dense.device)
    return dense.masked_fill(coins[:, columns // 2] == columns % 2, 0)


def quantize(dense: Tensor, kind: str, grouped: bool, height: int = 1) -> tuple[Matrix, Tensor]:
    """Gives the matrix, and its values in float32. Each `height` rows share their scales."""
    rows, k = dense.shape
    if kind == "bf16":
        codes = dense.bfloat16()
        return Matrix(kind, codes, dense.new_ones(rows, 1)), codes.float()
    group = GROUP if grouped else k
    blocks = pad(dense, (0, -k % group)).view(rows, -1, group)
    largest = {"int4": 7.5, "int8": 127.5, "e4m3": 448, "nf4": 1}[kind]
    peaks = pad(blocks.abs().amax(2), (0, 0, 0, -rows % height)).unflatten(0, (-1, height)).amax(1)
    shared = (peaks / largest).bfloat16().float()
    scales = shared.repeat_interleave(height, 0)[:rows, :, None]
    scaled = (blocks / scales).clamp(-largest, largest)
    if kind == "nf4":
        table = nf4_table(dense.device)
        indices = torch.bucketize(scaled, (table[1:] + table[:-1]) / 2)
        codes, values = indices.to(torch.uint8), table[indices]
    elif kind == "e4m3":
        codes = scaled.to(torch.float8_e4m3fn)
        values = codes.float()
    else:
        values = scaled.round().clamp(max=largest - 0.5)
        codes = values.to(torch.int8)
    matrix = Matrix(kind, codes.flatten(1)[:, :k].contiguous(), shared)
    return matrix, (values * scales).flatten(1)[:, :k]


class Layer:
    """A random weight. Y is checked by Y·P = X·(Wᵀ·P) for a random P, which every element of Y
    enters, and which costs little at any size."""

    def __init__(self, scheme: Scheme, n: int, k: int, device: torch.device) -> None:
        torch.manual_seed(0)
        self.scheme, self.n, self.k, self.device = scheme, n, k, device
        self.probes = torch.randn(n, PROBES, device=device)
        self.probed = torch.zeros(k, PROBES, device=device)
        parts, height = [], GROUP if scheme.blocked else 1
        for probes in self.probes.split(ROWS_AT_ONCE):
            dense = torch.randn(len(probes), k, device=device) / k**0.5
            dense = prune(dense) if scheme.sparse else dense
            part, values = quantize(dense, scheme.weights, scheme.grouped or scheme.blocked, height)
            self.probed += values.T @ probes
            parts.append(part)
        codes, scales = torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts])
        self.w = Matrix(scheme.weights, codes, scales)

    def activations(self, m: int) -> tuple[Matrix, Tensor]:
        dense = torch.randn(m, self.k, device=self.device)
        return quantize(dense, self.scheme.activations, self.scheme.blocked)

    def scale_sums(self, sums: Tensor, x: Matrix) -> Tensor:
        """Y, from a product of the bare codes, whose X may have been padded."""
        return sums[: len(x.codes)] * x.scales * self.w.scales.T

    def error(self, y: Tensor, x_values: Tensor) -> float:
        """An estimate of the relative error of `y`, in the Frobenius norm."""
        if y.shape != (len(x_values), self.n):
            raise ValueError(f"the result has the shape {tuple(y.shape)}")
        wanted = x_values @ self.probed
        return float((y.float() @ self.probes - wanted).norm() / wanted.norm())

    def need_multiples(self, n: int = 1, k: int = 1) -> None:
        for name, size, step in ("N", self.n, n), ("K", self.k, k):
            if size % step:
                raise Unsupported(f"{name} must be a multiple of {step}")

    def need_gpu(self) -> None:
        if self.device.type != "cuda":
            raise Unsupported("needs a GPU")
