"""Speed-up against M, with a panel for each scheme."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from contest.results import BEST_PEER, Row, means

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {
    "nibblemm": "#d55e00",
    "humming": "#0072b2",
    "torch": "#009e73",
    "gemlite": "#cc79a7",
    "bitsandbytes": "#e69f00",
    "deep_gemm": "#56b4e9",
}
PANELS_ACROSS = 4
# Text stays text, a $ starts no formula, and the same rows give the same file.
STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "", "font.size": 7}

Curves = dict[str, dict[int, float]]  # speed-ups, by library and M


def curves_by_scheme(rows: list[Row]) -> dict[str, Curves]:
    """Only means that cover all the shapes of their M."""
    panels: dict[str, Curves] = {}
    for scheme, libraries in means(rows).items():
        for library, line in libraries.items():
            for m, mean in line.items():
                if library != BEST_PEER and isinstance(m, int) and mean.is_whole:
                    panels.setdefault(scheme, {}).setdefault(library, {})[m] = mean.speedup
    return panels


def draw_panel(
    axes: Axes, scheme: str, curves: Curves, ms: list[int], top: int
) -> dict[str, Line2D]:
    axes.set(title=scheme, xlabel="M", xscale="log", ylim=(0, top))
    axes.set_xticks(ms, [str(m) for m in ms])
    axes.minorticks_off()
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter("{x:.0f}\N{MULTIPLICATION SIGN}")
    axes.grid(axis="y", color="#ddd")
    axes.axhline(1, color="#555", linestyle="--", linewidth=0.8)
    lines = {}
    for library, speedups in curves.items():
        is_ours, own_ms = library == "nibblemm", sorted(speedups)
        (lines[library],) = axes.plot(
            own_ms,
            [speedups[m] for m in own_ms],
            ".-",
            color=COLOURS.get(library, "#666"),
            linewidth=2 if is_ours else 1,
            zorder=4 if is_ours else 3,
            gid=f"{scheme}.{library}",
        )
    return lines


def save(rows: list[Row], path: Path) -> None:
    """Writes an SVG file, unless the rows hold no mean for a value of M."""
    if not (panels := curves_by_scheme(rows)):
        return
    speedups = [curve for curves in panels.values() for curve in curves.values()]
    ms = sorted({m for curve in speedups for m in curve})
    top = math.ceil(max(max(curve.values()) for curve in speedups))
    down = math.ceil(len(panels) / PANELS_ACROSS)
    with matplotlib.rc_context(STYLE):
        figure = Figure((2.3 * PANELS_ACROSS, 0.6 + 2 * down), layout="constrained")
        lines: dict[str, Line2D] = {}
        for place, (scheme, curves) in enumerate(panels.items(), 1):
            lines |= draw_panel(
                figure.add_subplot(down, PANELS_ACROSS, place), scheme, curves, ms, top
            )
        versions = {row.library: row.version for row in rows}
        labels = [f"{library} {versions[library]}" for library in lines]
        figure.legend(
            lines.values(), labels, loc="outside lower center", ncols=len(lines), frameon=False
        )
        figure.suptitle(
            f"Speed-up over torch's bf16 product on {rows[0].device}, geometric mean over layers"
        )
        figure.savefig(path, format="svg", metadata={"Date": None})
