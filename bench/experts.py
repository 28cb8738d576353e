"""One layer of a mixture of experts, in nibblemm and in whichever of its peers is installed.

"products" are the two grouped products alone, with the routing prepared outside the timing.
nibblemm and triton_kernels also apply the gate in the first. "layer" is all from ids and weights
to Y. Each time is the median of several replays of one CUDA graph, whose calls differ in their
routing. Y is checked first, and a library that fails or is wrong leaves a blank cell.

torch has bf16 weights, and triton_kernels MXFP4. humming, vllm (its default kernels) and marlin
(vLLM's other choice) have 4 bits in groups of 128, or of 64 where 128 does not divide K.
"""

import argparse
import gc
import importlib
import itertools
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from installed import choose_libraries
from mixture.problem import LAYER, MODELS, PRODUCTS, SKEWS, Batch, Contender, Layer
from timing import make_parser, microseconds, start_on

COLUMNS = [
    *((PRODUCTS, name) for name in ("nibblemm", "torch", "humming", "triton_kernels")),
    *((LAYER, name) for name in ("nibblemm", "vllm", "marlin")),
]
LIBRARIES = list(dict.fromkeys(library for _, library in COLUMNS))
TOLERANCE = 0.1  # schemes that round X to 8 bits stray by up to about 5%

Line = tuple[str, str, int]  # a model, a routing and a count of tokens
Times = dict[tuple[Line, str, str], list[float]]  # of each mode, by line, part and library


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--libraries", nargs="+", choices=LIBRARIES, help="by default all that are installed")
    add("--models", nargs="+", choices=MODELS, default=[m for m in MODELS if m != "tiny"])
    add("--routings", nargs="+", choices=SKEWS, default=list(SKEWS))
    add("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096])
    add("--scheme", default="w4a16-g128", help="nibblemm's")
    add("--warm", action="store_true", help="only check, which fills the kernel caches")
    args = parser.parse_args()
    args.libraries = choose_libraries(parser, args.libraries, LIBRARIES)
    return args


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.times: Times = defaultdict(list)
        self.failed: set[str] = set()

    @contextmanager
    def surviving(self, library: str, case: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed.add(library)
            print(f"{case}: failed", file=sys.stderr)
            traceback.print_exception(error, limit=-4)

    def try_contender(self, contender: Contender, batch: Batch) -> tuple[float, float | None]:
        """Its error, and its microseconds."""
        calls = [contender.bind(batch, routing) for routing in batch.routings]
        error = batch.error(calls[0].y(), *contender.stacks)
        if not error < TOLERANCE:
            raise ValueError(f"Y is off by {error:.0%}")

        def work() -> None:
            for call in calls:
                call.timed()

        work()
        if self.args.warm:
            return error, None
        return error, microseconds(work, self.args.device) / len(calls)

    def try_library(self, library: str, model: str) -> None:
        layer = Layer(MODELS[model], self.args.scheme, self.args.device)
        contenders = importlib.import_module(f"mixture.with_{library}").contenders(layer)
        for routing, tokens in itertools.product(self.args.routings, self.args.tokens):
            batch = Batch(layer, tokens, SKEWS[routing])
            for contender in contenders:
                case = f"{model} {routing} {tokens} {contender.part} {library} {contender.mode}"
                with self.surviving(library, case.strip()):
                    error, us = self.try_contender(contender, batch)
                    taken = "" if us is None else f", {us:.1f} us"
                    print(f"{case.strip()}: off by {error:.1%}{taken}", file=sys.stderr)
                    if us is not None:
                        self.times[(model, routing, tokens), contender.part, library].append(us)

    def try_all(self) -> None:
        # One library's weights at a time: DeepSeek-V3's take 6 GB in 4 bits, and 23 GB in bf16.
        for model, library in itertools.product(self.args.models, self.args.libraries):
            with self.surviving(library, f"{model} {library}"):
                gc.collect()
                torch.cuda.empty_cache()
                self.try_library(library, model)


def print_table(args: argparse.Namespace, times: Times) -> None:
    """A library with several modes gets its best."""
    columns = [column for column in COLUMNS if column[1] in args.libraries]

    def show(model: str, routing: str, tokens: int | str, cells: list[str]) -> None:
        print(f"{model:<15}{routing:<8}{tokens:>6}" + "".join(f"{cell:>16}" for cell in cells))

    show("microseconds", "", "", [part for part, _ in columns])
    show("model", "routing", "tokens", [library for _, library in columns])
    for model, routing, tokens in itertools.product(args.models, args.routings, args.tokens):
        modes = [times.get(((model, routing, tokens), *column)) for column in columns]
        show(model, routing, tokens, [f"{min(us):.1f}" if us else "" for us in modes])


def main() -> None:
    args = parse_arguments()
    start_on(args.device)
    run = Run(args)
    run.try_all()
    if not args.warm:
        print_table(args, run.times)
    if "nibblemm" in run.failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
