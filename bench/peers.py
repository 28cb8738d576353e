"""Times nibblemm beside torch's built-ins, and beside whichever of humming-kernels, gemlite,
bitsandbytes and DeepGEMM (alone or inside vLLM) is installed. Writes a CSV file and a plot, and
prints speed-ups over bf16. Under `-s24`, torch's product is cuSPARSELt's, after a search.

Every library gets the same codes and scales, with the activations already quantized, and chooses
its own kernel. Each result is checked. Each time is the median of several replays of one CUDA
graph, whose calls rotate over more weights than the L2 cache holds. `fp8-fast` is `fp8` with its
sum kept in the tensor core, which is the only way that humming and gemlite have.
"""

import argparse
import csv
import dataclasses
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from contest import results
from contest.problem import SCHEMES
from contest.results import BASELINE, Row, Shape
from contest.workers import run_cases
from installed import choose_libraries, version
from timing import device_name, make_parser

import nibblemm as nm

LOW_BIT = [scheme for scheme in SCHEMES if scheme != BASELINE]
SERVED = {
    "nibblemm": LOW_BIT,
    "torch": ["w4a16-g128", "w8a8", "fp8", "fp8-fast", "fp8-b128", "w8a8-s24", "fp8-s24"],
    "humming": ["w4a4", "w4a8", "w4a16-g128", "w8a8", "fp8-fast"],
    "bitsandbytes": ["nf4-g128", "w8a8"],
    "gemlite": ["w4a16-g128", "w8a8", "fp8-fast"],
    "deep_gemm": ["fp8-b128"],
}


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--shapes", action="append", default=[], help="llm (the default), diffusion, or a file")
    add("--shape", action="append", default=[], metavar="MxNxK")
    add("--schemes", nargs="+", choices=LOW_BIT, default=LOW_BIT)
    add("--libraries", nargs="+", choices=SERVED, help="by default all that are installed")
    add("--csv", type=Path, default=Path("peers.csv"), help="gets each row as it comes")
    add("--plot", type=Path, help="an SVG file; by default beside the CSV file")
    add("--timeout", type=float, default=300, help="seconds for a case, with its compilation")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--read", type=Path, metavar="CSV", help="time nothing: print and plot an earlier run")
    mode("--warm", action="store_true", help="time nothing: fill the kernel caches, on all cores")
    args = parser.parse_args()
    args.libraries = choose_libraries(parser, args.libraries, SERVED)
    return args


def list_shapes(name: str, options: list[str]) -> list[Shape]:
    """The `nibblemm` command holds the built-in lists, and reads the files."""
    command = shutil.which("nibblemm", path=Path(sys.executable).parent) or "nibblemm"
    with tempfile.NamedTemporaryFile() as file:
        plan = [command, "plan", "--device", "cpu", "--scheme", "w8a8", "--csv", file.name]
        if subprocess.run([*plan, *options], stdout=subprocess.DEVNULL).returncode:
            raise SystemExit(2)
        lines = csv.DictReader(Path(file.name).read_text().splitlines())
        return [(name, int(line["M"]), int(line["N"]), int(line["K"])) for line in lines]


def list_cases(args: argparse.Namespace) -> list[Row]:
    shapes = list_shapes("given", [f"--shape={text}" for text in args.shape]) if args.shape else []
    for name in args.shapes or ([] if shapes else ["llm"]):
        shapes += list_shapes(Path(name).stem, ["--shapes", name])
    entries = [("torch", BASELINE)]
    for library in args.libraries:
        entries += [(library, scheme) for scheme in SERVED[library] if scheme in args.schemes]
    device = device_name(args.device)
    versions = {library: version(library) for library, _ in entries} | {"nibblemm": nm.__version__}
    cases = [
        Row(library, versions[library], scheme, *shape, device)
        for library, scheme in entries
        for shape in shapes
    ]
    lists = list(dict.fromkeys(shape[0] for shape in shapes))
    # The libraries take turns at each layer, so that all meet a card that is equally warm.
    return sorted(cases, key=lambda case: (lists.index(case.shapes), case.N, case.K))


def show(row: Row) -> None:
    us = "" if row.us is None else f"{row.us:.1f} us"
    case = f"{row.library:<13}{row.scheme:<13}{row.M:>6}{row.N:>7}{row.K:>7}"
    print(f"{case}{us:>13}  {row.status}\n", end="", file=sys.stderr, flush=True)


def measure(args: argparse.Namespace) -> None:
    cases = list_cases(args)
    with args.csv.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(results.HEADER)

        def report(row: Row) -> None:
            writer.writerow(dataclasses.astuple(row))
            show(row)

        run_cases(cases, args.device, report, args.timeout)


def summarize(path: Path, plot_path: Path) -> list[Row]:
    rows = results.read_rows(path)
    print("Speed-up over bf16, geometric mean. (n): over only n of the column's shapes.\n")
    print(results.table(rows))
    if faults := sum(row.is_fault() for row in rows):
        print(f"\n{faults} cases are wrong or failed, and are left out: see {path}")
    if importlib.util.find_spec("matplotlib"):
        from contest import plot

        plot.save(rows, plot_path)
    else:
        print(f"\nFor a plot, install matplotlib and run again with --read {path}")
    return rows


def main() -> None:
    args = parse_arguments()
    if args.warm:
        cores = len(os.sched_getaffinity(0))
        return run_cases(list_cases(args), args.device, show, args.timeout, timed=False, jobs=cores)
    if not args.read:
        measure(args)
    path = args.read or args.csv
    rows = summarize(path, args.plot or path.with_suffix(".svg"))
    if not args.read and any(row.is_fault() for row in rows if row.library == "nibblemm"):
        raise SystemExit(1)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(f"peers.py: {error}") from None
