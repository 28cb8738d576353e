"""Loading a transformers checkpoint that another tool quantized."""

import inspect
import threading
from typing import Any

from torch import nn

from nibblemm._container import FilePath
from nibblemm._dtypes import dtype_id
from nibblemm._files import blaming
from nibblemm._torch.places import TORCH_DTYPES
from nibblemm.checkpoints._config import reader_for
from nibblemm.torch._checkpoint import Checkpoint
from nibblemm.torch._filler import Filler


def _model_class(config: Any) -> Any:
    import transformers

    name = (config.architectures or [""])[0]
    if not hasattr(transformers, name):
        raise ValueError(f"transformers has no architecture {name!r}: pass model_class")
    return getattr(transformers, name)


def _hollow_model(model_class: Any, config: Any, **options: Any) -> Any:
    """Parameters are on the meta device. Buffers are real, since no checkpoint holds them all."""
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, value: nn.Parameter | None) -> Any:
        if value is None or value.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(value.to("meta"), value.requires_grad)

    build = getattr(model_class, "from_config", None) or model_class._from_config
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return build(config, **options)


def from_pretrained(
    name_or_folder: FilePath,
    *,
    device: Any = "cpu",
    dtype: Any = None,
    model_class: Any = None,
    attn_implementation: str | None = None,
    **options: Any,
) -> Any:
    """A transformers model, in evaluation mode, from a checkpoint that another tool quantized.

    It reads GPTQ, AWQ, bitsandbytes, compressed-tensors, FP8, HIGGS, MXFP4 and ModelOpt, without
    their packages. The codes stay as they are, and no quantized layer or expert is ever dense.

    dtype: of the activations and the dense tensors. By default the checkpoint's.
    model_class: such as `AutoModelForCausalLM`. By default the checkpoint's architecture.
    options: for `huggingface_hub.snapshot_download`, such as `revision` and `token`, or values of
        the model's config, such as `num_labels`.
    """
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, GenerationConfig

    import nibblemm.torch.transformers  # noqa: F401 (registers our own method)

    for_hub = inspect.signature(snapshot_download).parameters
    hub_options = {key: options.pop(key) for key in list(options) if key in for_hub}
    with blaming(name_or_folder):
        checkpoint = Checkpoint(name_or_folder, hub_options)
        quantization = checkpoint.quantization_config()
        if not quantization:
            raise ValueError(
                "it is not quantized: load it with transformers, then use quantize_model"
            )
        is_ours = quantization.get("quant_method") == "nibblemm"
        reader = None if is_ours else reader_for(quantization)
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        for key, value in options.items():
            if not hasattr(config, key):
                raise ValueError(f"{key} is no option of from_pretrained, the Hub or the config")
            setattr(config, key, value)
        model_class = model_class or _model_class(config)
        saved = checkpoint.list_tensors()
        dtype = TORCH_DTYPES[dtype_id("dtype", dtype or config.dtype or checkpoint.dense_dtype())]
        options = {"dtype": dtype, "attn_implementation": attn_implementation}
        if is_ours:
            return model_class.from_pretrained(checkpoint.folder, config=config, **options).to(
                device
            )
        for part in (config, config.get_text_config()):
            for key in ("quantization_config", "compression_config"):
                vars(part).pop(key, None)
        config.name_or_path = str(name_or_folder)
        model = _hollow_model(model_class, config, **options)
        Filler(model, checkpoint, device, dtype).fill(saved, reader, quantization)
    if checkpoint.has_adapter():  # as transformers does
        model.load_adapter(str(checkpoint.folder))
    if model.can_generate() and (checkpoint.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    return model.to(device).eval()
