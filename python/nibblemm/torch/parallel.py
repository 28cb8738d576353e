"""Tensor parallelism for quantized layers: styles for torch's `parallelize_module`.

Each rank must hold the same layer, and keeps its own part of the codes. Nothing is quantized again.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from nibblemm._weight import Weight
from nibblemm.torch._cuts import rows_sharing_a_scale, share, take_columns, take_rows
from nibblemm.torch._linear import Linear, is_quantized
from nibblemm.torch._parameter import parameter_of
from nibblemm.torch._state import text_in, text_tensor

__all__ = ["ColumnParallel", "RowParallel"]


def _summed(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    # The functional form: compiled, an in-place one inside an autograd.Function loses its gradient.
    return collectives.wait_tensor(collectives.all_reduce(tensor.contiguous(), "sum", mesh))


def _own_columns(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return tensor.chunk(mesh.size(), -1)[mesh.get_local_rank()]


class _Shared(torch.autograd.Function):
    """An input that every rank has, and uses in part: its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.mesh), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, mesh: DeviceMesh) -> Tensor:
        return _summed(partial, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        parts = [torch.empty_like(part) for _ in range(mesh.size())]
        dist.all_gather(parts, part, group=mesh.get_group())
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _own_columns(grad, ctx.mesh), None


class _Shard(Linear):
    axis: str
    mesh: DeviceMesh
    meets_whole: bool
    """Whether the side that is cut, the output's or the input's, is whole outside the layer."""

    @classmethod
    def convert(
        cls, layer: Any, weight: Weight, rows: slice, mesh: DeviceMesh, meets_whole: bool
    ) -> nn.Module:
        """In place, since `parallelize_module` does not put a new module into its parent."""
        layer.weight = parameter_of(weight.to(mesh.device_type), layer.weight.dtype)
        layer.out_features, layer.in_features = weight.shape
        if layer.bias is not None:
            bias = layer.bias.detach()[rows].to(mesh.device_type, copy=True)
            layer.bias = nn.Parameter(bias, layer.bias.requires_grad)
        layer.__class__ = cls
        layer.mesh, layer.meets_whole = mesh, meets_whole
        return layer

    @property
    def part(self) -> str:
        return f"part {self.mesh.get_local_rank()} of {self.mesh.size()} along {self.axis}"

    def check_part(self, stored: Tensor) -> None:
        if text_in(stored) != self.part:
            raise ValueError(f"the state is {text_in(stored)}, but this rank holds {self.part}")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.mesh.size() > 1:
            destination[f"{prefix}shard"] = text_tensor(self.part)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        others = dict(state)
        if (stored := others.pop(f"{prefix}shard", None)) is not None:
            try:
                self.check_part(stored)
            except ValueError as error:
                rest[-1].append(f"{prefix}shard: {error}")
                return
        super()._load_from_state_dict(others, prefix, *rest)


class _ColumnShard(_Shard):
    axis = "N"

    def forward(self, input: Tensor) -> Tensor:
        y = self._multiply(_Shared.apply(input, self.mesh), self.bias)
        return _Gather.apply(y, self.mesh) if self.meets_whole else y


class _RowShard(_Shard):
    axis = "K"

    def forward(self, input: Tensor) -> Tensor:
        x = input
        if self.meets_whole:
            if x.shape[-1] != (k := self.in_features * self.mesh.size()):
                raise ValueError(f"x has the shape {tuple(x.shape)}; its last axis must be K = {k}")
            x = _own_columns(_Shared.apply(x, self.mesh), self.mesh)
        y = _Sum.apply(self._multiply(x, None), self.mesh)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def _weight_of(layer: nn.Module) -> Weight:
    if isinstance(layer, _Shard):
        raise ValueError("the layer is sharded already")
    if not is_quantized(layer):
        raise TypeError(f"the layer is {layer}; it must be nibblemm's Linear, and quantized")
    return layer.weight  # type: ignore[return-value]


class ColumnParallel(ParallelStyle):
    """Cuts a layer along N. Every rank takes the whole input, and gives its own columns of the
    output; or with `gather_output`, all of them."""

    def __init__(self, *, gather_output: bool = False) -> None:
        self.gather_output = gather_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        whole = _weight_of(module)
        units = {"a block of scales": rows_sharing_a_scale(whole)}
        rows = share("N", whole.shape[0], device_mesh.get_local_rank(), device_mesh.size(), units)
        weight = take_rows(whole, torch.arange(rows.start, rows.stop))
        return _ColumnShard.convert(module, weight, rows, device_mesh, self.gather_output)


class RowParallel(ParallelStyle):
    """Cuts a layer along K. Every rank takes its own columns of the input, or with `split_input`
    all of them, and gives the whole output."""

    def __init__(self, *, split_input: bool = False) -> None:
        self.split_input = split_input

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        whole, ranks = _weight_of(module), device_mesh.size()
        weight, gathered = take_columns(whole, device_mesh.get_local_rank(), ranks)
        if gathered is not None:
            raise ValueError(f"K = {whole.shape[1]} over {ranks} ranks cuts inside the permutation")
        return _RowShard.convert(module, weight, slice(None), device_mesh, self.split_input)
