"""`python -m nibblemm quantize`."""

import argparse
import contextlib
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nibblemm._command import export, text
from nibblemm._command.scores import logits_on, scores_of
from nibblemm.torch import choose_schemes, quantize_model
from nibblemm.torch._choice import choose_layers
from nibblemm.torch._layers import canonical
from nibblemm.torch.transformers import usual_filter

_WINDOWS_A_BATCH = 2
_FITTING_SHARE = 0.5
"""Of a GPU's free memory. A larger model stays on the CPU, and visits it a block at a time."""


@contextlib.contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """One that takes the name `path` once it is whole, or never."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists already, and is not an empty folder")
    path = path.resolve()
    if path.is_mount() or path == Path.cwd():
        raise OSError(f"{path} is in use, and cannot be replaced: name a new folder inside it")
    near = next(parent for parent in path.parents if parent.exists())
    with tempfile.TemporaryDirectory(".unfinished", f".{path.name}.", near) as hidden:
        (draft := Path(hidden, "model")).mkdir()
        yield draft
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(path)  # which fails if files have come there since


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"--device {name}: {error}") from None


def _load(name: str, device: torch.device) -> tuple[Any, Any]:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized already: start from the dense model")
    if config.is_encoder_decoder or any("Masked" in kind for kind in config.architectures or ()):
        raise ValueError(f"{name} is not a causal language model: use quantize_model in Python")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    options = {"dtype": "auto", "trust_remote_code": False, "output_loading_info": True}
    model, loading = AutoModelForCausalLM.from_pretrained(name, **options)
    if missing := loading["missing_keys"]:
        raise ValueError(f"{name} has no {min(missing)}, which a causal language model needs")
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
    fits = model.get_memory_footprint() < _FITTING_SHARE * room
    return model.to(device) if fits else model, tokenizer


def _say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)


def quantize(options: argparse.Namespace) -> None:
    is_own = options.format == "nibblemm"
    scheme = canonical(options.scheme or ("nf4-g64" if is_own else "w4a16-g128"))
    candidates = None if is_own else export.candidates(options.rows)
    if not is_own:
        export.check_scheme(scheme)
    words = text.read_start(options.text, options.tokens) if options.text else None
    device = _device(options.device)
    with _new_folder(options.out) as folder:
        model, tokenizer = _load(options.model, device)
        how: dict[str, Any] = {"filter": usual_filter(model), "device": device}
        if not (chosen := choose_layers(model, scheme, how["filter"])[0]):
            raise ValueError(f"{options.model} has no layer that can be quantized")
        if not is_own:
            export.check_model(model, chosen)
        if words is None:
            _say("the model writes its own text")
            windows = text.written_by(model, tokenizer, options.tokens)
        else:
            windows = text.from_file(model.config, tokenizer, words, options.tokens)
        samples, before = windows.samples.split(_WINDOWS_A_BATCH), logits_on(model, windows.tested)
        schemes: Any = scheme
        if options.bits is not None:
            _say("choosing schemes")
            limits = options.bits, options.rows
            schemes = choose_schemes(model, samples, *limits, schemes=candidates, **how)
        _say(f"calibrating on {windows.samples.numel()} tokens")
        report = quantize_model(model, schemes, calibration=samples, **how)
        after = logits_on(model, windows.tested)
        dense, ours = (scores_of(logits, before, windows.tested) for logits in (before, after))
        if is_own:
            model.save_pretrained(folder)
        else:
            export.save(model, report.quantized, folder)
        tokenizer.save_pretrained(folder)
        size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"{report}\nwrote {size / 1e6:.1f} MB to {options.out}")
    print(f"on {windows.tested.numel()} tokens that it did not calibrate on:")
    print(f"  before: perplexity {dense.perplexity:.2f}, KL {dense.kl:.4f}")
    print(f"  after:  perplexity {ours.perplexity:.2f}, KL {ours.kl:.4f}")
