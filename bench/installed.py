"""Finds the libraries that the benchmarks compare with, without importing them."""

import argparse
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterable
from pathlib import Path

# vLLM's wheel carries deep_gemm and triton_kernels, which run without the rest of it.
if vllm := importlib.util.find_spec("vllm"):
    sys.path += [str(Path(root, "third_party")) for root in vllm.submodule_search_locations or ()]

PACKAGES = {"marlin": "vllm"}
DISTRIBUTIONS = {"humming": "humming-kernels"}


def choose_libraries(
    parser: argparse.ArgumentParser, asked: list[str] | None, known: Iterable[str]
) -> list[str]:
    """Those that were asked for, or else all that are installed."""
    installed = [name for name in known if importlib.util.find_spec(PACKAGES.get(name, name))]
    if missing := set(asked or ()) - set(installed):
        parser.error(f"not installed: {', '.join(sorted(missing))}")
    return asked or installed


def version(library: str) -> str:
    try:
        return importlib.metadata.version(DISTRIBUTIONS.get(library, library))
    except importlib.metadata.PackageNotFoundError:  # inside another's wheel
        spec = importlib.util.find_spec(library)
        source = Path(spec.origin).read_text() if spec and spec.origin else ""
        found = re.search(r"^__version__ = ['\"](.+)['\"]", source, re.MULTILINE)
        return found[1] if found else "unknown"
