"""llm-compressor's GPTQ and AWQ, on the model and the texts of perplexity.py, as w4a16-g64.

llm-compressor pins its own torch and transformers, so install it in an environment of its own.
Its AWQ pins memory, so it needs a GPU, or `Tensor.pin_memory` patched out.
"""

import copy
import time

import language_model
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from timing import make_parser, start_on
from transformers import AutoTokenizer

from nibblemm._command.scores import logits_on, scores_of

WEIGHTS = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 64}
HOW = {"config_groups": {"all": {"targets": ["Linear"], "weights": WEIGHTS}}, "ignore": ["lm_head"]}
RECIPES = {
    "GPTQ": lambda: [GPTQModifier(**HOW)],
    "AWQ": lambda: [AWQModifier(duo_scaling="both"), QuantizationModifier(**HOW)],
}


def main() -> None:
    parser = make_parser(__doc__)
    language_model.add_options(parser, tokens=4096)
    parser.add_argument("--calibrate", type=int, default=8192, metavar="TOKENS")
    parser.add_argument("--methods", nargs="+", choices=RECIPES, default=RECIPES)
    args = parser.parse_args()
    start_on(args.device)
    dense, windows = language_model.load(args)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    samples = language_model.other_text(tokenizer, windows, args.calibrate)
    batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples]
    wanted = logits_on(dense, windows)
    for method in args.methods:
        model, start = copy.deepcopy(dense), time.perf_counter()
        loader = torch.utils.data.DataLoader(batches)  # type: ignore[arg-type, var-annotated]
        oneshot(model, processor=tokenizer, dataset=loader, recipe=RECIPES[method]())
        seconds = time.perf_counter() - start
        perplexity, kl = scores_of(logits_on(model, windows), wanted, windows)
        print(f"| {method} | {perplexity:.1f} | {kl:.3f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
