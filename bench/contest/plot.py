"""An SVG of speed-up against M, with a panel for each scheme."""

import math
from html import escape

from contest.results import BEST_PEER, Column, Mean, Row, means

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {
    "nibblemm": "#d55e00",
    "humming": "#0072b2",
    "torch": "#009e73",
    "gemlite": "#cc79a7",
    "bitsandbytes": "#e69f00",
}
PANELS_ACROSS = 4
WIDTH, HEIGHT = 220, 190  # of a panel, with its margins
LEFT, RIGHT, TOP, BOTTOM = 34, 204, 28, 156  # of its axes
HEADING = 52


def text(x: float, y: float, words: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{extra}>{escape(words)}</text>'


def curve(points: list[tuple[float, float]], library: str) -> str:
    colour = COLOURS.get(library, "#666")
    width = 2.5 if library == "nibblemm" else 1.3
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    # Round caps make dots of strokes that have no length.
    dots = "".join(f"M{x:.1f} {y:.1f}h0" for x, y in points)
    return (
        f'<g stroke="{colour}" fill="none"><polyline points="{path}" stroke-width="{width}"/>'
        f'<path d="{dots}" stroke-width="{width + 3}" stroke-linecap="round"/></g>'
    )


def panel(scheme: str, curves: dict[str, dict[int, float]], ms: list[int], top: int) -> str:
    def x_of(m: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(m / ms[0]) / (math.log(ms[-1] / ms[0]) or 1)

    def y_of(speedup: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * speedup / top

    parts = [text((LEFT + RIGHT) / 2, TOP - 10, scheme, extra=' font-weight="bold" font-size="13"')]
    for level in range(0, top + 1, -(-top // 6)):
        stroke = 'stroke="#555" stroke-dasharray="4 3"' if level == 1 else 'stroke="#ddd"'
        parts.append(f'<path d="M{LEFT} {y_of(level):.1f}H{RIGHT}" {stroke}/>')
        parts.append(text(LEFT - 7, y_of(level) + 4, f"{level}\N{MULTIPLICATION SIGN}", "end"))
    parts += [text(x_of(m), BOTTOM + 15, str(m), extra=' font-size="10"') for m in ms]
    parts.append(text((LEFT + RIGHT) / 2, BOTTOM + 29, "M"))
    for library, speedups in reversed(curves.items()):
        parts.append(curve([(x_of(m), y_of(speedups[m])) for m in sorted(speedups)], library))
    return "\n".join(parts)


def whole_means_by_m(line: dict[Column, Mean]) -> dict[int, float]:
    return {m: mean.speedup for m, mean in line.items() if isinstance(m, int) and mean.is_whole}


def svg(rows: list[Row]) -> str | None:
    """None if the rows hold no mean for a value of M."""
    panels: dict[str, dict[str, dict[int, float]]] = {}
    for scheme, libraries in means(rows).items():
        for library, line in libraries.items():
            if library != BEST_PEER and (speedups := whole_means_by_m(line)):
                panels.setdefault(scheme, {})[library] = speedups
    if not panels:
        return None
    lines = [line for curves in panels.values() for line in curves.values()]
    ms = sorted({m for line in lines for m in line})
    top = math.ceil(max(max(line.values()) for line in lines))
    width, height = PANELS_ACROSS * WIDTH, HEADING + -(-len(panels) // PANELS_ACROSS) * HEIGHT
    title = f"Speed-up over torch's bf16 product on {rows[0].device}, geometric mean over layers"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="11" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(12, 20, title, "start", ' font-size="14"'),
    ]
    versions = {row.library: row.version for row in rows}
    shown = dict.fromkeys(library for curves in panels.values() for library in curves)
    for i, library in enumerate(shown):
        x = 16 + i * 172
        parts.append(curve([(x, 38), (x + 16, 38)], library))
        parts.append(text(x + 24, 42, f"{library} {versions[library]}", "start"))
    for i, (scheme, curves) in enumerate(panels.items()):
        x, y = i % PANELS_ACROSS * WIDTH, HEADING + i // PANELS_ACROSS * HEIGHT
        parts.append(f'<g transform="translate({x} {y})">\n{panel(scheme, curves, ms, top)}\n</g>')
    return "\n".join([*parts, "</svg>\n"])
