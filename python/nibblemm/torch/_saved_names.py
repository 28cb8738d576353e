"""From a checkpoint's tensors to a model's, which transformers may rename, join or split."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from nibblemm.torch._dense import holder_of, is_stack, layout_of, stack_names


class _IntoLayout:
    """A step of a conversion, after those that make a stack or its bias."""

    def convert(self, made: dict[str, Tensor], model: Any, full_layer_name: str, **_: Any) -> Any:
        layout = layout_of(*holder_of(model, full_layer_name.removesuffix("_bias")))
        if full_layer_name.endswith("_bias"):
            return {name: layout.interleaved(tensor, -1) for name, tensor in made.items()}
        return {name: layout.to_model(tensor) for name, tensor in made.items()}


def _stacking_steps(loading: Any, has_biases: bool) -> list[Any]:
    """For models whose own files hold stacks, as Llama 4's do. Quantizers write a layer for each
    expert, and transformers would rebuild the model around those."""
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    suffixes = {"weight": "", "bias": "_bias"} if has_biases else {"weight": ""}
    return [
        loading.WeightConverter(
            [rf"\.experts\.\d+\.{name}\.{member}" for name in names],
            f".experts.{stack}{suffix}",
            [
                loading.MergeModulelist(0),
                *[loading.Concatenate(1)] * (len(names) - 1),
                _IntoLayout(),
            ],
        )
        for stack, names in parts.items()
        for member, suffix in suffixes.items()
    ]


class SavedNames:
    def __init__(self, model: Any, state: dict[str, Any], steps: list[Any] | None = None) -> None:
        """`steps` replace those for the model's safetensors files."""
        from transformers import core_model_loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._loading, self._model, self._state = core_model_loading, model, state
        steps = steps or get_model_conversion_mapping(model)
        self._renamings = [s for s in steps if isinstance(s, core_model_loading.WeightRenaming)]
        self._converters = [s for s in steps if isinstance(s, core_model_loading.WeightConverter)]
        if any(map(stack_names, model.modules())):
            has_biases = any(key.endswith(".experts.down_proj_bias") for key in state)
            self._converters += _stacking_steps(core_model_loading, has_biases)

    def in_order(self, saved: Iterable[str]) -> list[str]:
        """As transformers takes them: it joins experts in this order."""
        return sorted(saved, key=self._loading.dot_natural_key)

    def _resolve(self, saved: str) -> tuple[str, str | None]:
        rename, prefix = self._loading.rename_source_key, self._model.base_model_prefix
        key, pattern = rename(saved, self._renamings, self._converters, prefix, self._state)
        if key not in self._state:
            for renamings in (self._renamings, []):
                if (plain := rename(saved, renamings, [], prefix, self._state)[0]) in self._state:
                    return plain, None
        return key, pattern

    def key_of(self, saved: str) -> str:
        """The model's name for a tensor, or for the first that a conversion makes of it."""
        return self._resolve(saved)[0]

    def is_converted(self, saved: str) -> bool:
        key, pattern = self._resolve(saved)
        return pattern is not None and key in self._state

    def converter_of(self, saved: str) -> Any:
        """Of a tensor that is converted."""
        name = renamed(saved, self._renamings)
        return next(c for c in self._converters if c.rename_source_key(name)[1])

    def layer_names(self, saved: str) -> tuple[str, ...]:
        """What a config may call a layer. Its maker saw the model of some release."""
        name = self.key_of(f"{saved}.weight").removesuffix(".weight")
        if is_stack(self._model, name):
            name = renamed(saved, self._renamings)
        is_bare = self._model.base_model is self._model
        return saved, name, *[f"{self._model.base_model_prefix}.{name}"] * is_bare

    def convert(
        self, saved_names: Iterable[str], read: Callable[[str], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """The model's tensors, by name, from saved ones that are converted."""
        pending: dict[str, Any] = {}
        for saved in saved_names:
            key, pattern = self._resolve(saved)
            if pattern is None:
                raise ValueError(f"transformers does not convert {saved}")
            if key not in pending:
                pending[key] = copy.deepcopy(self.converter_of(saved))
            pending[key].add_tensor(key, saved, pattern, functools.partial(read, saved))
        for key, converter in pending.items():
            try:
                made = converter.convert(key, model=self._model, config=self._model.config)
            except (AttributeError, IndexError, KeyError, RuntimeError) as error:
                raise ValueError(f"{key} cannot be made of the saved tensors: {error}") from None
            for name, tensor in made.items():
                yield name, tensor[0] if isinstance(tensor, list) else tensor


def renamed(key: str, renamings: Iterable[Any]) -> str:
    for renaming in renamings:
        key = renaming.rename_source_key(key)[0]
    return key
