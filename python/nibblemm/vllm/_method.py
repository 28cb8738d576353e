"""A linear layer of vLLM's that runs on nibblemm."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from nibblemm._files import blaming
from nibblemm._format import Format
from nibblemm._gate import gate_flags
from nibblemm.vllm._base import NibblemmMethod
from nibblemm.vllm._checkpoint import Checkpoint
from nibblemm.vllm._intake import AwaitedWeight, Intake
from nibblemm.vllm._products import flags_of, multiply
from nibblemm.vllm._shards import Loader
from nibblemm.vllm._version import fitting


def _parameter_name(part: int) -> str:
    return f"weight_{part}" if part else "weight"


class NibblemmLinearMethod(NibblemmMethod, LinearMethodBase):
    """Its parts lie side by side along N."""

    def __init__(
        self, vllm_config: Any, checkpoint: Checkpoint, scheme: str | None, search: bool
    ) -> None:
        super().__init__(vllm_config, checkpoint, search)
        self._scheme = scheme

    @fitting()
    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        nothing, n = torch.empty(0, dtype=params_dtype), sum(output_partition_sizes)
        unpadded = n - getattr(layer, "padding_size", 0)
        real_rows = getattr(layer, "num_org_embeddings_per_partition", unpadded)
        self._padding = n - real_rows
        sizes = input_size, input_size_per_partition, n, real_rows
        self.intake = Intake(*sizes, nothing.device, params_dtype, self._scheme, self._search)
        layer.weight = AwaitedWeight(
            data=nothing, input_dim=1, output_dim=0, weight_loader=attributes["weight_loader"]
        )
        layer.weight.receive = functools.partial(self._receive, weakref.ref(layer))
        layer.register_buffer("gathered_columns", None, persistent=False)
        layer._skip_layerwise_reload = True  # a reload comes through `_receive` too

    def _receive(self, layer_ref: Any, load: Loader, loaded: Tensor) -> None:
        layer = layer_ref()
        with fitting(), blaming(layer.prefix):
            self.intake.add(load, loaded, self._checkpoint.latest)
            self._store_if_whole(layer)

    def _store_if_whole(self, layer: Any) -> None:
        if not self.intake.is_whole():
            return
        joined = self.intake.joined()
        if isinstance(joined, Tensor):
            self._store(layer, (), [joined])
            layer.quant_method = UnquantizedLinearMethod()
        else:
            self._store(layer, tuple(w._format for w in joined), [w._packed for w in joined])

    def _store(self, layer: Any, formats: tuple[Format, ...], tensors: list[Tensor]) -> None:
        columns, loader = self.intake.columns, layer.weight.weight_loader
        named = {_parameter_name(part): tensor for part, tensor in enumerate(tensors)}
        if isinstance(layer.weight, AwaitedWeight):
            if columns is not None and layer.tp_size != get_tensor_model_parallel_world_size():
                raise ValueError("its permutation crosses the cuts of a group of its own ranks")
            for name, tensor in named.items():
                layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            self.formats, layer.gathered_columns = formats, columns
            self._flags = [flags_of([fmt], self.options) for fmt in formats]
            layer.weight.weight_loader = loader
            return
        self._check_same(formats, (columns is None) == (layer.gathered_columns is None))
        for name, tensor in named.items():
            getattr(layer, name).data.copy_(tensor)
        if columns is not None:
            layer.gathered_columns.copy_(columns)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        """A head is ours only if the checkpoint holds its own weight."""
        return layer

    def parts(self, layer: Any) -> list[Tensor]:
        return [getattr(layer, _parameter_name(part)) for part in range(len(self.formats))]

    def is_one_product(self) -> bool:
        return len(self.formats) == 1 and not self._padding

    def apply_gate(self, activation: str) -> None:
        """From now on, the layer gives the activation of its first half, times its second."""
        self.gate = activation
        self._flags[0] |= gate_flags(activation, gated=True)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer.gathered_columns is not None:
            x = tensor_model_parallel_all_gather(x, -1).index_select(-1, layer.gathered_columns)
        outputs, start = [], 0
        for fmt, packed, flags in zip(self.formats, self.parts(layer), self._flags, strict=True):
            own_bias = None if bias is None else bias[start : start + fmt.n]
            outputs.append(multiply(x, fmt, packed, own_bias, flags))
            start += fmt.n
        if self._padding:
            outputs.append(x.new_zeros(*x.shape[:-1], self._padding))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
