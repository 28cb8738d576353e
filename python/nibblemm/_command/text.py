"""The tokens to calibrate on, and others to test on."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

WINDOW = 512
_TESTED_TOKENS, _WRITTEN_AT_ONCE = 4096, 32
_MOST_CHARACTERS_A_TOKEN = 32


class Text(NamedTuple):
    """Each is [windows, length]."""

    samples: Tensor
    tested: Tensor


def read_start(path: Path, tokens: int) -> str:
    """No more of the file than can be used."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read((tokens + _TESTED_TOKENS) * _MOST_CHARACTERS_A_TOKEN)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from None


def _plan(config: Any, tokens: int) -> tuple[int, int, int]:
    """A window's length, and how many there are of samples and to test on."""
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or WINDOW
    length = max(2, min(WINDOW, longest, tokens))
    return length, -(-tokens // length), -(-min(tokens, _TESTED_TOKENS) // length)


def _start_of_prompts(tokenizer: Any) -> list[int]:
    """Windows must start alike, since most models set their first token apart."""
    return [i for i in tokenizer("x").input_ids[:1] if i == tokenizer.bos_token_id]


def from_file(config: Any, tokenizer: Any, text: str, tokens: int) -> Text:
    """A short text gives a third of itself to the test."""
    length, wanted, tested = _plan(config, tokens)
    ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    start = _start_of_prompts(tokenizer)
    step, found = length - len(start), ids.input_ids
    count = min(len(found) // step, wanted + tested)
    if count < 2:
        raise ValueError(f"the text has {len(found)} tokens; it needs at least {2 * step}")
    windows = torch.tensor([start + found[i * step : (i + 1) * step] for i in range(count)])
    held_out = max(1, count // 3, count - wanted) if count < wanted + tested else tested
    return Text(windows[:-held_out], windows[-held_out:])


@torch.no_grad()
def written_by(model: Any, tokenizer: Any, tokens: int) -> Text:
    """Sampled from the model as it is, with no end. The same on every run."""
    from transformers import GenerationConfig

    length, wanted, tested = _plan(model.config, tokens)
    starts = tokenizer.bos_token_id, tokenizer.eos_token_id, 0
    first = torch.full((wanted + tested, 1), next(i for i in starts if i is not None))
    own, model.generation_config = model.generation_config, GenerationConfig()
    options = {"do_sample": True, "top_k": 0, "max_length": length}
    try:
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(0)
            parts = [
                model.generate(ids, attention_mask=torch.ones_like(ids), **options)
                for ids in first.to(model.device).split(_WRITTEN_AT_ONCE)
            ]
    finally:
        model.generation_config = own
    windows = torch.cat(parts).cpu()
    if not _start_of_prompts(tokenizer):  # then any token may come first
        windows[1::2] = windows[1::2].roll(length // 2, 1)
    return Text(*windows.split([wanted, tested]))
