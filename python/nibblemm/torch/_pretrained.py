"""Loading a transformers checkpoint that another tool quantized."""

import importlib
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nibblemm._container import FilePath
from nibblemm._dtypes import dtype_id
from nibblemm._files import blaming
from nibblemm._tensors import TORCH_DTYPES
from nibblemm._weight import Weight
from nibblemm.torch import _layers
from nibblemm.torch._checkpoint import Checkpoint
from nibblemm.torch._linear import dense_matrix

_METHODS = ("gptq", "awq", "bitsandbytes", "compressed-tensors", "fp8", "higgs")
# Older releases of transformers saved these buffers, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$")


def _reader_for(quantization: Mapping[str, Any]) -> Any:
    is_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    method = quantization.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
    if not quantization:
        raise ValueError("it is not quantized: load it with transformers, then use quantize_model")
    if method not in _METHODS:
        raise ValueError(f"quant_method is {method!r}; supported: {', '.join(_METHODS)}")
    return importlib.import_module(f"nibblemm.checkpoints.{method.replace('-', '_')}")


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


def _renamer(model: Any, state: dict[str, Any]) -> Callable[[str], str]:
    """From a checkpoint's names to the model's. It merges and splits no tensors."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    steps = [s for s in get_model_conversion_mapping(model) if isinstance(s, WeightRenaming)]

    def rename(key: str) -> str:
        renamed = rename_source_key(key, steps, [], model.base_model_prefix, state)[0]
        return key if key in state and renamed not in state else renamed

    return rename


def _split(keys: Iterable[str], members: Iterable[str]) -> dict[str, list[str]]:
    """The quantized layers, each with its members. A lone `weight` is a dense layer's."""
    layers = defaultdict(list)
    for key in keys:
        for member in members:
            if key.endswith(f".{member}"):
                layers[key.removesuffix(f".{member}")].append(member)
    return {name: found for name, found in layers.items() if found != ["weight"]}


def _is_ignored(model: Any, key: str) -> bool:
    patterns = (*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ()))
    return any(re.search(pattern, key) for pattern in patterns)


def _read_layer(reader: Any, tensors: dict[str, Tensor], config: Any, name: str) -> Weight:
    try:
        return reader.read(tensors, config, name)
    except (KeyError, AttributeError, re.error) as error:
        raise ValueError(f"the quantization config is malformed: {error!r}") from None


def _put_layer(model: Any, name: str, weight: Weight) -> None:
    dense = model.get_submodule(name)
    if obstacle := _layers.obstacle(name, dense, model.get_submodule(name.rpartition(".")[0])):
        raise ValueError(f"it cannot be replaced: {obstacle}")
    if weight.shape != (shape := tuple(dense_matrix(dense).shape)):
        raise ValueError(f"it is {weight.shape} in the checkpoint, but {shape} in the model")
    _layers.replace_layer(model, name, weight)


def _dtype_for(model: Any, key: str, current: Tensor, dtype: torch.dtype) -> torch.dtype:
    kept = {*(model._keep_in_fp32_modules_strict or ())}
    if dtype == torch.float16:
        kept |= {*(model._keep_in_fp32_modules or ())}
    is_kept = current.is_floating_point() and any(f".{part}." in f".{key}." for part in kept)
    return torch.float32 if is_kept else current.dtype


def _put_tensor(model: Any, key: str, stored: Tensor, current: Tensor, dtype: torch.dtype) -> None:
    if current.is_floating_point() and (stored.itemsize == 1 or not stored.is_floating_point()):
        raise ValueError(f"it is {stored.dtype}, but the checkpoint has no scales for it")
    if stored.shape != current.shape:
        raise ValueError(f"it is {list(stored.shape)}, but the model needs {list(current.shape)}")
    owner, _, member = key.rpartition(".")
    value = stored.to(_dtype_for(model, key, current, dtype))
    if isinstance(current, nn.Parameter):
        value = nn.Parameter(value, current.requires_grad)
    setattr(model.get_submodule(owner), member, value)


def _tie(model: Any) -> None:
    """Whichever name of a tied pair the checkpoint held, the other takes its tensor."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pair in model.all_tied_weights_keys.items():
        for key, source in (pair, reversed(pair)):
            if key in parameters and parameters[key].is_meta and source in parameters:
                owner, _, member = key.rpartition(".")
                parameters[key] = parameters[source]
                setattr(model.get_submodule(owner), member, parameters[source])
    model.all_tied_weights_keys = {
        key: source
        for key, source in model.all_tied_weights_keys.items()
        if key in parameters and parameters[key] is parameters.get(source)
    }


def _fill(model: Any, checkpoint: Checkpoint, reader: Any, device: Any, dtype: torch.dtype) -> None:
    quantization, keys = checkpoint.quantization_config(), dict.fromkeys(checkpoint.list_tensors())
    state = model.state_dict(keep_vars=True)
    rename, replaced = _renamer(model, state), set()
    for saved, members in _split(list(keys), reader.MEMBERS).items():
        name = rename(f"{saved}.weight").removesuffix(".weight")
        if all(rename(f"{saved}.{member}") in state for member in members if member != "weight"):
            continue  # a parameter of the model's own, with a name such as "scales"
        for member in members:
            del keys[f"{saved}.{member}"]
        with blaming(saved):
            if f"{name}.weight" in state and _layers.is_linear(model.get_submodule(name)):
                tensors = {key: checkpoint.tensor(f"{saved}.{key}", device) for key in members}
                _put_layer(model, name, _read_layer(reader, tensors, quantization, saved))
                replaced.add(name)
            elif not _is_ignored(model, f"{name}.weight"):
                raise ValueError(
                    "it is quantized, but is no linear layer of the model; embeddings and the "
                    "fused experts of a mixture are not supported"
                )
    unused = []
    for saved in keys:
        key = rename(saved)
        owner, _, member = key.rpartition(".")
        with blaming(saved):
            if key in state and not (owner in replaced and member == "weight"):
                _put_tensor(model, key, checkpoint.tensor(saved, device), state[key], dtype)
            elif owner in replaced:
                # AutoGPTQ wrote a bias of zeros for layers that have none.
                if member != "bias" or checkpoint.tensor(saved, "cpu").any():
                    raise ValueError("the quantized layer has no use for it")
            elif not _is_ignored(model, key):
                unused.append(saved)
    _tie(model)
    loaded = {rename(key) for key in keys}
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_optional = any(re.search(p, key) for p in model._keys_to_ignore_on_load_missing or ())
        is_buffer = not isinstance(tensor, nn.Parameter)
        if tensor.is_meta or (is_buffer and key in state.keys() - loaded and not is_optional):
            raise ValueError(f"the tensor {key} is missing")
    if not replaced:
        raise ValueError("its config says that it is quantized, but no layer is")
    if unused:
        message = f"the model has no use for {len(unused)} of the tensors, such as {unused[0]}"
        warnings.warn(message, stacklevel=3)


def from_pretrained(
    name_or_folder: FilePath,
    *,
    device: Any = "cpu",
    dtype: Any = None,
    model_class: Any = None,
    attn_implementation: str | None = None,
    **hub_options: Any,
) -> Any:
    """A transformers model, in evaluation mode, from a checkpoint that another tool quantized.

    It reads GPTQ, AWQ, bitsandbytes, compressed-tensors, block FP8 and HIGGS, without their
    packages. The codes stay as they are, and no quantized layer is ever dense.

    dtype: of the activations and the dense tensors. By default the checkpoint's.
    model_class: such as `AutoModelForCausalLM`. By default the checkpoint's architecture.
    hub_options: for `huggingface_hub.snapshot_download`, such as `revision` and `token`.
    """
    from transformers import AutoConfig, GenerationConfig

    import nibblemm.torch.transformers  # noqa: F401 (registers our own method)

    with blaming(name_or_folder):
        checkpoint = Checkpoint(name_or_folder, hub_options)
        quantization = checkpoint.quantization_config()
        is_ours = quantization.get("quant_method") == "nibblemm"
        reader = None if is_ours else _reader_for(quantization)
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        model_class = model_class or _model_class(config)
        dtype = TORCH_DTYPES[dtype_id("dtype", dtype or config.dtype or torch.float32)]
        options = {"dtype": dtype, "attn_implementation": attn_implementation}
        if is_ours:
            checkpoint.list_tensors()
            return model_class.from_pretrained(checkpoint.folder, **options).to(device)
        for part in (config, config.get_text_config()):
            for key in ("quantization_config", "compression_config"):
                vars(part).pop(key, None)
        config.name_or_path = str(name_or_folder)
        model = _hollow_model(model_class, config, **options)
        _fill(model, checkpoint, reader, device, dtype)
    if model.can_generate() and (checkpoint.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    _layers.note_quantized(model)
    return model.to(device).eval()
