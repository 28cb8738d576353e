"""A language model's perplexity and its KL from dense under each scheme, as a Markdown table."""

import argparse
import copy
import time
from typing import Any

import language_model
from timing import make_parser, start_on
from transformers import AutoTokenizer

from nibblemm._command import text
from nibblemm._command.scores import logits_on, scores_of
from nibblemm.torch import choose_schemes, quantize_inputs, quantize_model
from nibblemm.torch.transformers import usual_filter

SCHEMES = ["w8a8", "w8a8-h64", "w4a16-g64", "nf4-g64", "w4a8", "w4a8-h64", "w4a4", "w4a4-h64"]


def samples_for(args: argparse.Namespace, model: Any, tested: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if args.calibrate_on == "chapters":
        return language_model.other_text(tokenizer, tested, args.calibrate)
    if args.calibrate_on == "own":
        return text.written_by(model, tokenizer, args.calibrate).samples
    words = language_model.source_code()
    return text.from_file(model.config, tokenizer, words, args.calibrate).samples


def main() -> None:
    parser = make_parser(__doc__)
    language_model.add_options(parser, tokens=4096)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES, help="or bits for choose_schemes")
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--calibrate", type=int, metavar="TOKENS")
    parser.add_argument("--calibrate-on", choices=("chapters", "code", "own"), default="chapters")
    parser.add_argument("--quantize-x", nargs="+", default=[], choices=("int8", "fp8"))
    args = parser.parse_args()
    start_on(args.device)
    dense, windows = language_model.load(args)
    samples = samples_for(args, dense, windows).split(2) if args.calibrate else None
    wanted = logits_on(dense, windows)
    print(f"{args.model}, {args.tokens} tokens\n\n| scheme | perplexity | KL | seconds |")
    print("| --- | --: | --: | --: |")
    print(f"| dense | {scores_of(wanted, wanted, windows).perplexity:.1f} | | |")
    for name in args.schemes:
        model, start, scheme = copy.deepcopy(dense), time.perf_counter(), name
        if samples and name[0].isdigit():
            scheme = choose_schemes(model, samples, float(name), filter=usual_filter(model))
        quantize_model(model, scheme, search=args.search, calibration=samples)
        seconds = time.perf_counter() - start
        for quantize_x in (None, *args.quantize_x):
            quantize_inputs(model, quantize_x, min_rows=0)
            perplexity, kl = scores_of(logits_on(model, windows), wanted, windows)
            label = f"`{name}`, {quantize_x} X" if quantize_x else f"`{name}`"
            print(f"| {label} | {perplexity:.1f} | {kl:.3f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
