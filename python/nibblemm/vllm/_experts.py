"""A layer of experts of vLLM's that runs on nibblemm. vLLM routes, and sums over the ranks."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from nibblemm._files import blaming
from nibblemm._mixture import Formula, Mixture
from nibblemm._torch.mixture import moe
from nibblemm._weight import Weight
from nibblemm.torch._layout import Layout
from nibblemm.vllm._base import NibblemmMethod
from nibblemm.vllm._checkpoint import Checkpoint
from nibblemm.vllm._expert_biases import create_biases, store_bias
from nibblemm.vllm._expert_intake import DOWN, FIRST, GATE, GATE_UP, SECOND, UP, ExpertIntake
from nibblemm.vllm._products import flags_of, prepare_stacks
from nibblemm.vllm._shards import matrix_of
from nibblemm.vllm._version import fitting

_PARAMETERS = "w13_weight", "w2_weight"


def is_interleaved(layer: Any) -> bool:
    return layer.activation.value == "swigluoai"


class NibblemmMoEMethod(NibblemmMethod, FusedMoEMethodBase):
    """Its parts are the stacks gate_up and down."""

    def __init__(
        self,
        vllm_config: Any,
        checkpoint: Checkpoint,
        layer: Any,
        formula: Formula,
        schemes: list[str],
        search: bool,
    ) -> None:
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        NibblemmMethod.__init__(self, vllm_config, checkpoint, search)
        self._formula, self._schemes = formula, schemes

    @fitting()
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        about, nothing = self.moe, torch.empty(0, dtype=params_dtype)
        self.intake = ExpertIntake(
            num_experts,
            hidden_size,
            intermediate_size_per_partition,
            about.tp_rank,
            about.tp_size,
            about.is_act_and_mul,
            about.has_bias,
            Layout(is_interleaved=is_interleaved(layer)),
            nothing.device,
            params_dtype,
            self._schemes,
            self._search,
            self._checkpoint.has_stacks(layer.layer_name),
        )
        self._first_id = 0 if layer.expert_map is None else layer.expert_map.tolist().index(0)
        own = range(self._first_id, self._first_id + num_experts)
        self._checkpoint.claim_experts(layer.layer_name, own, is_interleaved(layer))
        layer.prefix = layer.layer_name
        layer._skip_layerwise_reload = True  # a reload comes through `_receive` too
        for which in (FIRST, SECOND):
            self._register(layer, which, nothing)
        create_biases(layer, self.intake, attributes["weight_loader"])

    def _register(self, layer: Any, which: int, tensor: Tensor) -> None:
        parameter: Any = nn.Parameter(tensor, requires_grad=False)
        parameter.weight_loader = functools.partial(self._receive, weakref.ref(layer))
        # gpt-oss cuts its stacks itself, and copies them in.
        parameter.copy_ = functools.partial(self._receive_share, weakref.ref(layer), which)
        layer.register_parameter(_PARAMETERS[which], parameter)

    def _receive(
        self,
        layer_ref: Any,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """vLLM passes these by name. A 3-D tensor holds just the experts of this rank."""
        layer = layer_ref()
        with fitting(), blaming(layer.prefix):
            if shard_id not in (GATE, UP, DOWN):
                raise ValueError(f"the model loads its experts in a way of its own, as {shard_id}")
            if loaded_weight.ndim == 3:
                self._check_count(len(loaded_weight), self.intake.experts)
                matrices = dict(enumerate(loaded_weight))
            elif 0 <= (expert := expert_id - self._first_id) < self.intake.experts:
                matrices = {expert: loaded_weight}
            else:
                return False
            for expert, matrix in matrices.items():
                self.intake.add(shard_id, expert, matrix_of(matrix, self._checkpoint.latest))
            self._store_if_whole(layer)
        return True

    def _receive_share(self, layer_ref: Any, which: int, share: Tensor) -> None:
        layer = layer_ref()
        with fitting(), blaming(layer.prefix):
            self._check_count(len(share), self.intake.experts)
            for expert, matrix in enumerate(share):
                self.intake.quantize(which, expert, matrix_of(matrix, None))
            self._store_if_whole(layer)

    def receive_stack(self, layer: Any, is_down: bool, stack: Weight) -> None:
        """All ranks' experts, with the gate first."""
        with fitting(), blaming(layer.prefix):
            self._check_count(stack.shape[0], self.moe.num_experts)
            for expert in range(self.intake.experts):
                self.intake.add(
                    DOWN if is_down else GATE_UP, expert, stack[self._first_id + expert]
                )
            self._store_if_whole(layer)

    def receive_bias(self, layer: Any, is_down: bool, bias: Tensor) -> None:
        """That of a stack, in the model's order."""
        with blaming(layer.prefix):
            self._check_count(len(bias), self.moe.num_experts)
            own = bias.narrow(0, self._first_id, self.intake.experts)
            store_bias(layer, self.intake, is_down, own)

    @staticmethod
    def _check_count(found: int, wanted: int) -> None:
        if found != wanted:
            raise ValueError(f"it has {found} experts in the checkpoint, but {wanted} in the model")

    def _store_if_whole(self, layer: Any) -> None:
        if not self.intake.is_whole():
            return
        stacks = self.intake.stacks()
        formats = tuple(w._format for w in stacks)
        if self.formats:
            self._check_same(formats)
            for part, w in zip(self.parts(layer), stacks, strict=True):
                part.data.copy_(w._packed)
            return
        for which, w in enumerate(stacks):
            self._register(layer, which, w._packed)
        self.formats, self._flags = formats, flags_of(formats, self.options)

    def parts(self, layer: Any) -> list[Tensor]:
        return [getattr(layer, name) for name in _PARAMETERS]

    def prepare(self, layer: Any) -> None:
        """The products, and by a run, the small kernels around them."""
        about, k, dtype = self.moe, self.moe.experts_per_token, self.intake.dtype
        rows = about.max_num_tokens * about.dp_size * about.pcp_size * k
        activation = self._formula.activation
        prepare_stacks(self.weights(layer), activation, rows, dtype, self.options)
        x = torch.zeros(1, self.intake.hidden, dtype=dtype, device=self.intake.device)
        self.apply(layer, x, x.new_zeros(1, k), x.new_zeros(1, k, dtype=torch.int32))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read it."""

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        """vLLM runs the shared experts. The ids of other ranks' experts, and the -1 of padding,
        fall outside the stacks and add nothing."""
        ids = topk_ids - self._first_id if self._first_id else topk_ids
        first, second = zip(self.formats, self.parts(layer), strict=True)
        biases = layer.gate_up_bias, layer.w2_bias if self.moe.has_bias else None
        mixture = Mixture(x, first, second, ids, topk_weights, *biases, self._formula, self._flags)
        return moe(mixture, None)
