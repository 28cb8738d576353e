"""Fails if the package's modules import in a circle, or if a layer imports one above it."""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent / "python"
HEIGHTS = {"checkpoints": 1, "compat": 2, "torch": 2, "vllm": 3, "_command": 3, "__main__": 4}
"""Of the subpackages. All else is the core, at 0. Those of one height do not see each other."""

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "nibblemm").rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports_of(path: Path) -> Iterator[str]:
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def layer_of(module: str) -> str:
    return next((part for part in module.split(".")[1:2] if part in HEIGHTS), "core")


def faults() -> Iterator[str]:
    graph = {module: MODULES.keys() & imports_of(path) for module, path in MODULES.items()}
    for module, imported in graph.items():
        for other in imported:
            own, theirs = layer_of(module), layer_of(other)
            if own != theirs and HEIGHTS.get(own, 0) <= HEIGHTS.get(theirs, 0):
                yield f"{module} may not import {other}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "a circle of imports: " + " > ".join(reversed(error.args[1]))


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
