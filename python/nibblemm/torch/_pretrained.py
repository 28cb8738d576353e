"""Loading a transformers checkpoint that another tool quantized."""

import contextlib
import inspect
import posixpath
from typing import Any

import torch

from nibblemm._container import FilePath
from nibblemm._files import blaming
from nibblemm.checkpoints._config import quantize_x_for, reader_for
from nibblemm.torch import _gguf, _hollow
from nibblemm.torch._checkpoint import Checkpoint
from nibblemm.torch._filler import Filler
from nibblemm.torch._quantize_inputs import quantize_inputs


def from_pretrained(
    name_or_folder: FilePath,
    *,
    device: Any = "cpu",
    dtype: Any = None,
    model_class: Any = None,
    attn_implementation: str | None = None,
    gguf_file: str | None = None,
    **options: Any,
) -> Any:
    """A transformers model, in evaluation mode, from a checkpoint that another tool quantized.

    It reads GPTQ, AWQ, AutoRound, bitsandbytes, compressed-tensors, FP8, HIGGS, MXFP4, ModelOpt and
    W4AFP8, without their packages, and GGUF. The codes stay as they are, and no quantized layer or
    expert is ever dense.

    name_or_folder: or the path of a GGUF file.
    gguf_file: the name of one in `name_or_folder`.
    dtype: of the activations and the dense tensors. By default the checkpoint's.
    model_class: such as `AutoModelForCausalLM`. By default the checkpoint's architecture. For a
        GGUF file it may be a model of diffusers', with the options `config` and `subfolder`.
    options: for `huggingface_hub.snapshot_download`, such as `revision` and `token`, or values of
        the model's config, such as `num_labels`.
    """
    from huggingface_hub import snapshot_download

    for_hub = inspect.signature(snapshot_download).parameters
    hub_options = {key: options.pop(key) for key in list(options) if key in for_hub}
    if gguf_file and not _gguf.is_of_diffusers(model_class):  # whose subfolder has the config
        gguf_file = posixpath.join(options.pop("subfolder", None) or "", gguf_file)
    if path := _gguf.locate(name_or_folder, gguf_file, hub_options):
        if attn_implementation:
            options["attn_implementation"] = attn_implementation
        return _gguf.load(path, model_class, device, dtype, options, hub_options)

    from transformers import AutoConfig, GenerationConfig

    import nibblemm.torch.transformers  # noqa: F401 (registers our own method)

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
        _hollow.configure(config, options)
        model_class = model_class or _hollow.class_for(config)
        saved = checkpoint.list_tensors()
        dtype = _hollow.float_dtype(dtype or config.dtype or checkpoint.dense_dtype())
        options = {"dtype": dtype, "attn_implementation": attn_implementation}
        if is_ours:
            return model_class.from_pretrained(checkpoint.folder, config=config, **options).to(
                device
            )
        for part in (config, config.get_text_config()):
            for key in ("quantization_config", "compression_config"):
                vars(part).pop(key, None)
        config.name_or_path = str(name_or_folder)
        model = _hollow.transformers_model(model_class, config, **options)
        Filler(model, checkpoint, device, dtype).fill(saved, reader, quantization)
        if quantize_x := quantize_x_for(quantization, torch.device(device)):
            with contextlib.suppress(ValueError):  # no layer can take it
                quantize_inputs(model, quantize_x)
    if checkpoint.has_adapter():  # as transformers does
        model.load_adapter(str(checkpoint.folder))
    if model.can_generate() and (checkpoint.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    return model.to(device).eval()
