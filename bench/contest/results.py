"""The CSV file's rows, and their geometric means."""

import csv
import statistics
from collections import defaultdict
from dataclasses import dataclass, fields
from pathlib import Path

BASELINE = "bf16"
BEST_PEER = "best peer"
BY_M = ("llm", "given")  # the other lists of shapes get one column each

Column = int | str  # an M, or the name of a list of shapes
Shape = tuple[str, int, int, int]


@dataclass(frozen=True)
class Row:
    library: str
    version: str
    scheme: str
    shapes: str
    M: int
    N: int
    K: int
    device: str
    us: float | None = None
    error: float | None = None
    status: str = ""

    def layer(self) -> tuple[str, str, int, int]:
        return self.library, self.scheme, self.N, self.K

    def shape(self) -> Shape:
        return self.shapes, self.M, self.N, self.K

    def is_fault(self) -> bool:
        return self.status != "ok" and not self.status.startswith("unsupported")


HEADER = [field.name for field in fields(Row)]


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        lines = list(csv.reader(file))
    if lines[:1] != [HEADER]:
        raise ValueError(f"{path} must start with the line {','.join(HEADER)}")
    rows = []
    for number, line in enumerate(lines[1:], 2):
        try:
            library, version, scheme, shapes, m, n, k, device, us, error, status = line
            sizes = int(m), int(n), int(k)
            figures = float(us) if us else None, float(error) if error else None
        except ValueError as reason:
            raise ValueError(f"{path}, line {number}: {reason}") from None
        rows.append(Row(library, version, scheme, shapes, *sizes, device, *figures, status))
    return rows


@dataclass(frozen=True)
class Mean:
    speedup: float
    count: int
    is_whole: bool  # over every shape of its column


def means(rows: list[Row]) -> dict[str, dict[str, dict[Column, Mean]]]:
    """Speed-ups over the baseline, by scheme, library and column. Only right results count."""
    timed = [(row, row.us) for row in rows if row.status == "ok" and row.us]
    dense = {row.shape(): us for row, us in timed if row.scheme == BASELINE}
    columns: dict[Column, list[Shape]] = defaultdict(list)
    for shape in dense:
        columns[shape[1] if shape[0] in BY_M else shape[0]].append(shape)
    times: dict[str, dict[str, dict[Shape, float]]] = defaultdict(lambda: defaultdict(dict))
    for row, us in timed:
        if row.scheme != BASELINE:
            times[row.scheme][row.library][row.shape()] = us
    for libraries in times.values():
        peers = [peer for name, peer in libraries.items() if name != "nibblemm"]
        if len(peers) > 1:
            served = set().union(*peers)
            libraries[BEST_PEER] = {s: min(p[s] for p in peers if s in p) for s in served}

    def by_column(us: dict[Shape, float]) -> dict[Column, Mean]:
        result = {}
        for column, shapes in columns.items():
            if ratios := [dense[shape] / us[shape] for shape in shapes if shape in us]:
                mean = statistics.geometric_mean(ratios)
                result[column] = Mean(mean, len(ratios), len(ratios) == len(shapes))
        return result

    return {
        scheme: {name: by_column(us) for name, us in libraries.items()}
        for scheme, libraries in times.items()
    }


def table(rows: list[Row]) -> str:
    """Markdown. A mean that lacks some of its column's shapes has their count in brackets."""
    results = means(rows)
    found = {c for libraries in results.values() for line in libraries.values() for c in line}
    columns = sorted(found, key=lambda column: (isinstance(column, str), column))

    def cell(mean: Mean | None) -> str:
        if mean is None:
            return ""
        return f"{mean.speedup:.2f}" + ("" if mean.is_whole else f" ({mean.count})")

    lines = [
        ["scheme", "library", *(f"M={c}" if isinstance(c, int) else c for c in columns)],
        ["---", "---", *["--:"] * len(columns)],
    ]
    for scheme, libraries in results.items():
        for name, line in libraries.items():
            lines.append([scheme, name, *(cell(line.get(column)) for column in columns)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
