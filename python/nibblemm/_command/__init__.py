"""`python -m nibblemm`. It imports torch only once the arguments have been read."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m nibblemm")
    about = "Calibrates a language model, and writes a folder that transformers and vLLM load."
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("quantize", help=about, description=about)
    add, size = command.add_argument, command.add_mutually_exclusive_group()
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("--out", type=Path, required=True, metavar="FOLDER", help="which must be new, or empty")
    size.add_argument("--scheme", help="by default nf4-g64, or w4a16-g128 in compressed-tensors")
    size.add_argument("--bits", type=float, help="choose each layer's scheme, for this mean size")
    add("--rows", type=_count, metavar="M", help="with --bits: prefer what is fast at this M")
    add("--text", type=Path, metavar="FILE", help="UTF-8; by default the model writes its own")
    add("--tokens", type=_count, default=8192, help="to calibrate on; by default %(default)s")
    add("--format", choices=("nibblemm", "compressed-tensors"), default="nibblemm")
    add("--device", help="by default cuda, if there is a GPU")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.rows and options.bits is None:
        parser.error("--rows needs --bits")
    try:
        from nibblemm._command.quantize import quantize

        quantize(options)
    except ModuleNotFoundError as error:
        parser.exit(1, f"error: {error}. The command needs torch and transformers\n")
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted; nothing was written", file=sys.stderr)
        return 130
    return 0
