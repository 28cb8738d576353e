"""What the modules with quantized weights share: moving them, and their part of a state_dict."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor, nn

from nibblemm._format import MEMBERS
from nibblemm._quantize_x import takes
from nibblemm.torch import _state
from nibblemm.torch._offload import teach_to_pack
from nibblemm.torch._parameter import WeightTensor, converted, format_of


class Holder(nn.Module):
    _weight_names: tuple[str, ...]
    """Of the parameters that may be quantized."""
    input_flags = 0
    """See `quantize_inputs`."""

    def _flags(self) -> int:
        """Of its products. A weight may since have got a scheme that cannot take `input_flags`."""
        for name in self._weight_names if self.input_flags else ():
            if (fmt := format_of(self._parameters.get(name))) and not takes(fmt, self.input_flags):
                return 0
        return self.input_flags

    def _own_weights(self) -> list[str]:
        """Not those that are parametrized or pruned."""
        return [name for name in self._weight_names if name in self._parameters]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own: dict[str, Any] = self._parameters
        weights = {name: w for name, w in own.items() if isinstance(w, WeightTensor)}
        with self._hiding(weights):
            super()._apply(fn, recurse)
        for name, weight in weights.items():
            self._parameters[name] = converted(weight, fn)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook":
            teach_to_pack(value, self)
        old = vars(self).get("_parameters", {}).get(name)
        if isinstance(old, WeightTensor) and old is not value:
            old._storage.separate()  # or its rows would stay among those of other layers
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._own_weights():
            _state.save_weight(self, name, destination, prefix)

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
        names = self._own_weights()
        others = dict(state) if names else state
        for name in names:
            if (key := prefix + name) not in state:
                missing.append(key)
                continue
            try:
                assign = metadata.get("assign_to_params_buffers", False)
                _state.load_weight(self, name, others, prefix, assign, load=errors)
            except (TypeError, ValueError) as error:
                errors.append(f"{key}: {error}")
                for member in MEMBERS:
                    others.pop(_state.member_key(prefix, name, member), None)
            del others[key]
        rest = prefix, metadata, strict, missing, unexpected, errors
        with self._hiding(names):
            super()._load_from_state_dict(others, *rest)

    @contextmanager
    def _hiding(self, names: Iterable[str]) -> Iterator[None]:
        """So that torch's own code deals with the other parameters alone."""
        weights = {name: self._parameters[name] for name in names}
        self._parameters.update(dict.fromkeys(weights))
        try:
            yield
        finally:
            self._parameters.update(weights)


def holds_quantized(module: nn.Module, name: str | None = None) -> bool:
    """Whether it is a layer or experts with a quantized weight: that of this name, or any."""
    names = module._weight_names if isinstance(module, Holder) else ()
    return any(format_of(module._parameters.get(own)) for own in names if name in (own, None))
