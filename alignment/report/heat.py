"""A finding's heat map as a handful of SVG paths, one for each shade."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby

from alignment.report.plots import Line
from alignment.result import HeatMap

SHADES = 8
DECADES = 2  # below the largest cell; with more, a pattern within one order of magnitude would vanish


@dataclass
class Heat:
    source: HeatMap
    width: int
    height: int
    areas: list[Line]
    faintest: float
    peak: float
    nonfinite: bool


def _shade(value: float, peak: float) -> str:
    if not math.isfinite(value):
        return "heat-nan"
    if value <= 0:
        return "heat0"
    decades = math.log10(peak) - math.log10(value)
    return f"heat{max(1, SHADES - int(decades / DECADES * SHADES))}"


def draw_heat(heat_map: HeatMap | None) -> Heat | None:
    if heat_map is None or not any(heat_map.cells):
        return None
    cells = heat_map.cells
    peak = max((value for line in cells for value in line if math.isfinite(value)), default=0.0)
    paths: dict[str, list[str]] = {}
    for y, line in enumerate(cells):
        x = 0
        for shade, stretch in groupby(_shade(value, peak) for value in line):
            length = len(list(stretch))
            paths.setdefault(shade, []).append(f"M{x} {y}h{length}v1h-{length}z")
            x += length
    areas = [Line("".join(parts), shade) for shade, parts in paths.items()]
    return Heat(heat_map, max(map(len, cells)), len(cells), areas, peak / 10**DECADES, peak, "heat-nan" in paths)
