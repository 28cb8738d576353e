"""transformers' experts with quantized stacks.

The module stays the same object. Its class becomes a subclass of what it was, since the model's
code asks for that class, for its attributes, and for its own gate function.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm._experts import mix
from nibblemm.torch._dense import dense_class, is_llama4_experts, layout_of, stack_names
from nibblemm.torch._gates import formula_of, gate_options
from nibblemm.torch._holder import Holder
from nibblemm.torch._layout import Layout
from nibblemm.torch._parameter import autocast, format_of, runs_packed


class Extension(nn.Module):
    """Goes before one of transformers' classes, among the bases of a class made at run time."""

    _dense_class: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank_module, type(self).__bases__, self.__getstate__()


@functools.cache
def extended(extension: type, dense: type) -> Any:
    members = {"_dense_class": dense, "_formula": formula_of(dense), "__module__": __name__}
    return type(f"Quantized{dense.__name__}", (extension, dense), members)


def blank_module(extension: type, dense: type) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(extended(extension, dense))


class Experts(Extension, Holder):
    """While a stack is dense, or needs a gradient, the model's own code runs on their values."""

    _first_layout: Layout

    def _note_stacks(self) -> None:
        self._weight_names = stack_names(self)
        self._first_layout = layout_of(self, self._weight_names[0])

    def _runs_packed(self) -> bool:
        first, second = self._weight_names
        return runs_packed(getattr(self, first)) and runs_packed(getattr(self, second))

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor, on_input: bool = False) -> Tensor:
        first, second = self._weight_names
        options = gate_options(self, self._first_layout)
        if getattr(self, "has_bias", False):
            bias = getattr(self, f"{first}_bias")
            options["gate_up_bias"] = self._first_layout.separated(bias, -1)
            options["down_bias"] = getattr(self, f"{second}_bias")
        stacks = getattr(self, first), getattr(self, second)
        options |= {"weights_on_input": on_input, "flags": self._flags()}
        y = mix(autocast(x), *stacks, ids, weights, **options)
        return y.to(x.dtype)

    def _each(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Each row through its one expert."""
        return self._mix(rows, ids[:, None], rows.new_ones(rows.shape[0], 1))

    def extra_repr(self) -> str:
        formats = {name: format_of(self._parameters.get(name)) for name in self._weight_names}
        return ", ".join(f"{name}={fmt and fmt.key!r}" for name, fmt in formats.items())


class RoutedExperts(Experts):
    """Those of transformers' registry."""

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if not self._runs_packed():
            return self._dense_class.forward(self, hidden_states, top_k_index, top_k_weights)
        if not getattr(self, "has_post_expert_norm", False):
            return self._mix(hidden_states, top_k_index, top_k_weights)
        ids = top_k_index.flatten()
        rows = self._each(hidden_states.repeat_interleave(top_k_index.shape[-1], 0), ids)
        known = ids.clamp(0, self.num_experts - 1)
        rows = self._apply_post_expert_norm(rows, known) * (ids == known)[:, None]
        weighted = rows.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)


class Llama4Experts(Experts):
    def forward(
        self: Any, hidden_states: Tensor, routing: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """With no ids and weights in `routing`, each expert takes an equal run of the rows."""
        if routing is not None:
            return self._mix(hidden_states, *routing, on_input=True)
        if not self._runs_packed():
            return self._dense_class.forward(self, hidden_states)
        rows = hidden_states.reshape(-1, self.hidden_size)
        ids = torch.arange(self.num_experts, device=rows.device)
        return self._each(rows, ids.repeat_interleave(rows.shape[0] // self.num_experts))


class Llama4Block(Extension):
    """Llama 4's code runs every token through every expert, as zeros where it is not routed."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if not (isinstance(self.experts, Llama4Experts) and self.experts._runs_packed()):
            return self._dense_class.forward(self, hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        shared = self.shared_expert(x)
        return shared + self.experts(x, (ids, weights)).to(shared.dtype), logits


def _change_class(module: Any, kind: Any) -> None:
    old, module.__class__ = type(module), kind
    for name in ("forward", "_old_forward"):  # accelerate's hooks keep the bound method
        if getattr(vars(module).get(name), "__func__", None) is old.forward:
            vars(module)[name] = kind.forward.__get__(module)


def extend(experts: Any, parent: Any) -> None:
    """Readies a module of experts for quantized stacks."""
    if isinstance(experts, Experts):
        return
    extension = Llama4Experts if is_llama4_experts(experts) else RoutedExperts
    _change_class(experts, extended(extension, dense_class(experts)))
    experts._note_stacks()
    if type(parent).__name__ == "Llama4TextMoe":
        _change_class(parent, extended(Llama4Block, dense_class(parent)))


def retract(module: Extension) -> None:
    """Gives a module its own class back."""
    _change_class(module, dense_class(module))
    for name in ("_weight_names", "_first_layout", "input_flags"):
        vars(module).pop(name, None)
