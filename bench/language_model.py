"""The pretrained model and the text on which accuracy is measured."""

import argparse
import inspect
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# Chapters of the Python Language Reference, which every CPython carries for `help()`.
TOPICS = ("execmodel", "objects", "types", "customization", "attribute-access")
WINDOW = 512


def add_options(parser: argparse.ArgumentParser, tokens: int) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=open, help="by default, the Python Language Reference")
    parser.add_argument("--tokens", type=int, default=tokens, help=f"in windows of {WINDOW}")


def load(args: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    """The model in fp32, and the text's first tokens as [windows, WINDOW]."""
    reference = " ".join(word for topic in TOPICS for word in topics[topic].split())
    text = args.text.read() if args.text else reference
    ids = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    if len(ids) < args.tokens or args.tokens % WINDOW:
        raise SystemExit(f"--tokens must be a multiple of {WINDOW}, and at most {len(ids)}")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return model.to(args.device), torch.tensor(ids[: args.tokens]).view(-1, WINDOW).to(args.device)


def other_text(tokenizer: Any, tested: torch.Tensor, tokens: int) -> torch.Tensor:
    """Windows of those chapters of the reference that share no 12 words in a row with `tested`."""

    def runs(words: list[str]) -> set[tuple[str, ...]]:
        return set(zip(*(words[i:] for i in range(12)), strict=False))

    known = runs(str(tokenizer.decode(tested.flatten())).split())
    chapters = (text.split() for _, text in sorted(topics.items()))
    words = [word for chapter in chapters if not runs(chapter) & known for word in chapter]
    ids = tokenizer(" ".join(words), verbose=False).input_ids
    if len(ids) < tokens or tokens % WINDOW:
        raise SystemExit(f"--calibrate must be a multiple of {WINDOW}, and at most {len(ids)}")
    return torch.tensor(ids[:tokens]).view(-1, WINDOW)


def source_code() -> str:
    """Text of another kind."""
    return inspect.getsource(argparse)
