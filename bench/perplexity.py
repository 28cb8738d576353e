"""A language model's perplexity under each scheme, as a Markdown table."""

import copy
import math
import statistics

import language_model
from timing import make_parser, start_on

from nibblemm.torch import quantize_model

SCHEMES = ["w8a8", "w8a8-h64", "w4a16-g64", "nf4-g64", "w4a8", "w4a8-h64", "w4a4", "w4a4-h64"]


def main() -> None:
    parser = make_parser(__doc__)
    language_model.add_options(parser, tokens=4096)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--search", action="store_true")
    args = parser.parse_args()
    start_on(args.device)
    dense, windows = language_model.load(args)
    print(f"{args.model}, {args.tokens} tokens\n\n| scheme | perplexity |\n| --- | --: |")
    for scheme in [None, *args.schemes]:
        model = copy.deepcopy(dense)
        quantize_model(model, {"*": scheme}, search=args.search)
        loss = statistics.mean(float(model(ids, labels=ids).loss) for ids in windows.split(1))
        print(f"| {f'`{scheme}`' if scheme else 'dense'} | {math.exp(loss):.1f} |", flush=True)


if __name__ == "__main__":
    main()
