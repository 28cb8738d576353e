"""The quantization method "nibblemm". It imports the rest only once a model asks for it."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from nibblemm.checkpoints._config import quantization_config
from nibblemm.vllm._stock import METHOD, as_saved, stock_config, stock_name, unreadable
from nibblemm.vllm._version import TESTED, fitting, logger, untested_version


@register_quantization_config(METHOD)
class NibblemmConfig(QuantizationConfig):
    quantization: dict[str, Any]
    """The checkpoint's config. It is empty for a dense one."""
    stock: Any = None
    """It answers for the layers that we cannot run, and for the KV cache."""

    def __init__(self, quantization: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.__setstate__({"quantization": quantization or {}})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker gets the config as a pickle, before it builds the model."""
        self.__dict__.update(state)
        with fitting():
            from nibblemm.vllm._model import watch_new_models

            watch_new_models()

    def __getattr__(self, name: str) -> Any:
        """Model code reads settings such as `weight_block_size` off the config."""
        if name.startswith("__") or self.stock is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.stock, name)

    @classmethod
    def get_name(cls) -> str:
        return METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NibblemmConfig":
        return cls(as_saved(config))

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != METHOD:
            return None
        name = stock_name(hf_quant_cfg, hf_config)
        if not name or not (what := unreadable(as_saved(hf_quant_cfg), name)):
            return METHOD
        logger.warning("nibblemm cannot read %s, so every layer keeps vLLM's own kernel", what)
        return name

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        if version := untested_version():
            logger.warning("nibblemm was tested with vLLM %s, and this is %s", TESTED, version)
        with fitting():
            from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

            from nibblemm.vllm._checkpoint import Checkpoint
            from nibblemm.vllm._contents import saved_shapes

            self.quantization = quantization_config(
                {"quantization_config": self.quantization},
                lambda name: get_hf_file_to_dict(name, model_name, revision) or {},
            )
            self.stock = stock_config(self.quantization, model_name, hf_config, revision)
            shapes = saved_shapes(model_name, revision)
            self.checkpoint = Checkpoint(self.quantization, shapes, self.stock is not None)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.checkpoint.rename(hf_to_vllm_mapper.map_name)
        if self.stock is not None:
            self.stock.apply_vllm_mapper(hf_to_vllm_mapper)

    def _others(self) -> Any:
        return self.stock or super()

    def get_cache_scale_mapper(self) -> Any:
        return self._others().get_cache_scale_mapper()

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM's for W4AFP8 renames the weight of every expert, for its own kernel."""
        if self.quantization.get("quant_method") == "w4afp8" and self.checkpoint.has_all_experts():
            return super().get_checkpoint_weight_mapper()
        return self._others().get_checkpoint_weight_mapper()

    def get_kv_cache_dtype(self, prefix: str) -> Any:
        return self._others().get_kv_cache_dtype(prefix)

    def get_linear_format(self, prefix: str) -> Any:
        return self._others().get_linear_format(prefix)

    @fitting()
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from nibblemm.vllm._choice import choose_method

        return choose_method(self, layer, prefix)
