"""Methods of other libraries that must know of quantized layers but have no hook.

A layer cannot tell which model holds it, so `save_pretrained` can learn of one only from inside.
Each wrapper leaves a model with no quantized layer to the original method.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from nibblemm.torch import _dequantize, _fused, _offload, _saving
from nibblemm.torch._holder import holds_quantized
from nibblemm.torch._parameter import format_of


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original method, and then its arguments."""
    if (original := getattr(owner, name, None)) is None:  # in another release of the library
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


class _HasQuantizedLayers:
    def __get__(self, model: Any, _: Any = None) -> bool:
        return model is not None and any(map(holds_quantized, model.modules()))


def _footprint(original: Any, model: Any, *args: Any, **kwargs: Any) -> int:
    weights = filter(format_of, model.parameters())
    return original(model, *args, **kwargs) - sum(
        w.numel() * w.itemsize - w.nbytes for w in weights
    )


def _patch_transformers(module: Any) -> None:
    _wrap(module.PreTrainedModel, "save_pretrained", _saving.save_transformers)
    _wrap(module.PreTrainedModel, "dequantize", _dequantize.dequantize_pretrained)
    _wrap(module.PreTrainedModel, "get_memory_footprint", _footprint)
    # peft prepares for training only the quantizers that it lists. This flag has no other effect.
    module.PreTrainedModel.hqq_quantized = _HasQuantizedLayers()


def _patch_diffusers(module: Any) -> None:
    _wrap(module.ModelMixin, "save_pretrained", _saving.save_diffusers)
    _wrap(module.ModelMixin, "get_memory_footprint", _footprint)
    _wrap(module.ModelMixin, "dequantize", _dequantize.dequantize_pretrained)


def _patch_attention(module: Any) -> None:
    _wrap(getattr(module, "AttentionMixin", None), "fuse_qkv_projections", _fused.fuse)
    for name in ("Attention", "AttentionModuleMixin"):
        _wrap(getattr(module, name, None), "fuse_projections", _fused.fuse)


def _patch_group_offloading(module: Any) -> None:
    _wrap(module.ModuleGroup, "__init__", _offload.offload_bytes)


def _patch_pipeline(module: Any) -> None:
    _wrap(module.DiffusionPipeline, "save_pretrained", _saving.save_pipeline)


def _patch_sentence_transformers(module: Any) -> None:
    _wrap(module.Module, "save_torch_weights", _saving.save_dense)


def _patch_peft(module: Any) -> None:
    _wrap(module.ModulesToSaveWrapper, "update", _dequantize.dequantize_copies)


class _PatchOnImport:
    """A finder for `sys.meta_path`, since each library may be imported after this package."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self.patches, self.finding = patches, set[str]()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self.patches or name in self.finding:
            return None
        self.finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding.remove(name)
        if spec and spec.loader:
            _wrap(spec.loader, "exec_module", self._run_and_patch)
        return spec

    def _run_and_patch(self, run: Any, module: Any) -> None:
        run(module)
        if module.__name__ in self.patches:
            self.patches[module.__name__](module)


def install() -> None:
    patches: dict[str, Callable[[Any], None]] = {
        "transformers.modeling_utils": _patch_transformers,
        "diffusers.models.modeling_utils": _patch_diffusers,
        "diffusers.models.attention": _patch_attention,
        "diffusers.hooks.group_offloading": _patch_group_offloading,
        "diffusers.pipelines.pipeline_utils": _patch_pipeline,
        "sentence_transformers.base.modules.module": _patch_sentence_transformers,
        "peft.utils.other": _patch_peft,
    }
    for name in patches.keys() & sys.modules.keys():
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _PatchOnImport(patches))
