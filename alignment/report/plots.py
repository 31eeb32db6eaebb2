"""The geometry of a run's charts. templates/drawings.html turns it into SVG, so that no chart needs a script.

An x is in thousandths of the width and a y in pixels, so a chart fits any screen while its text keeps its size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, TypeVar

from alignment.dump.keys import PHASES
from alignment.report.scales import LANE, NONFINITE, Linear, Log, Tick
from alignment.report.wording import figure
from alignment.result import Finding, Result, Row

K = TypeVar("K", bound=Hashable)

WIDTH = 1000
SHORT, BOTTOM, TOP = 200, 170, 12  # of the charts by step
MAX_DOTS = 700  # about one for each pixel and a half; beyond it, neighbours are represented by their worst
MAX_FLAGS, FLAG_WIDTH = 99, 19
SEVERITY = {"bitwise": 0, "rounding": 1, "waived": 2, "undecided": 3, "missing": 4, "diverged": 5}


class Dot(NamedTuple):
    x: float
    y: float
    style: str
    title: str


class Line(NamedTuple):
    path: str
    style: str


class Band(NamedTuple):
    x: float
    width: float
    label: str


@dataclass
class Plot:
    height: int
    caption: str
    y_ticks: list[Tick]
    x_ticks: list[Tick] = field(default_factory=list)
    bands: list[Band] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    flags: list[Dot] = field(default_factory=list)  # findings, titled by their number


def height_of(row: Row) -> float:
    """A row that fails with no distance to show must not sink to the zero lane, among the equal ones."""
    return math.nan if row.error == 0 and SEVERITY[row.status] > SEVERITY["waived"] else row.error


def _badness(row: Row) -> tuple[int, float]:
    error = height_of(row)
    return SEVERITY[row.status], math.inf if math.isnan(error) else error


def _worst_by(rows: Iterable[Row], group: Callable[[Row], K]) -> dict[K, Row]:
    groups: dict[K, list[Row]] = {}
    for row in rows:
        groups.setdefault(group(row), []).append(row)
    return {key: max(members, key=_badness) for key, members in groups.items()}


def _thin(rows: Sequence[Row]) -> list[tuple[int, Row]]:
    """At most MAX_DOTS rows, each with its place among all."""
    size = math.ceil(len(rows) / MAX_DOTS)
    groups = (range(start, min(start + size, len(rows))) for start in range(0, len(rows), size))
    places = (max(group, key=lambda place: _badness(rows[place])) for group in groups)
    return [(place, rows[place]) for place in places]


def _dot(x: float, y: Log, row: Row) -> Dot:
    size = row.problem or f"error {figure(row.error)}, limit {figure(row.limit)}"
    return Dot(x, y(height_of(row)), row.status, f"{row.key}\n{row.status}: {size}")


def _path(points: Iterable[tuple[float, float]]) -> str:
    return "".join(f"{'L' if place else 'M'}{x} {y}" for place, (x, y) in enumerate(points))


def _bound(placed: Sequence[tuple[float, Row]], y: Log, half: float) -> Line:
    """The limit of each dot. The levels are not joined: native limits jump about, and joins would hide the dots."""
    bounded = [(x, y(row.limit)) for x, row in placed if 0 < row.limit < math.inf]
    levels = []
    for level, stretch in groupby(bounded, key=lambda point: point[1]):
        xs = [x for x, _ in stretch]
        levels.append(_path([(round(xs[0] - half, 1), level), (round(xs[-1] + half, 1), level)]))
    return Line("".join(levels), "bound")


def _error_axis(rows: Sequence[Row], bottom: float, top: float) -> Log:
    return Log([*map(height_of, rows), *(row.limit for row in rows if 0 < row.limit < math.inf)], bottom, top)


def _first_bad_step(result: Result) -> int | None:
    steps = {row.key.step for row in result.rows}
    found = [finding.step for finding in result.findings if finding.step in steps]
    return min(found or [row.key.step for row in result.rows if row.status == "diverged"], default=None)


def _flags(findings: Sequence[Finding], rows: Sequence[Row], step: int | None) -> Iterable[tuple[int, int]]:
    """The number of each finding that has a dot, and that dot's place."""
    places = {(row.key.kind, row.key.name): place for place, row in enumerate(rows)}
    for number, finding in enumerate(findings[:MAX_FLAGS], 1):
        place = places.get((finding.kind, finding.tensor))
        if place is not None and finding.step == step:
            yield number, place


def module_errors(result: Result) -> Plot | None:
    """Each tensor at its worst microbatch. After a divergence, later steps only echo it, so they are left out."""
    step = _first_bad_step(result)
    chosen = (row for row in result.rows if step in (None, row.key.step))
    modules = list(_worst_by(chosen, lambda row: (row.key.kind, row.key.name)).values())
    if len(modules) < 2:
        return None
    # Microbatches and later steps can add to a phase after the next one has begun.
    modules.sort(key=lambda row: PHASES.index(row.key.phase))
    x, y = Linear([-0.5, len(modules) - 0.5], 0, WIDTH), _error_axis(modules, 276, 44)
    placed = [(x(place), row) for place, row in _thin(modules)]
    caption = "The worst of all steps" if step is None else f"Step {step}, the first that differs"
    plot = Plot(290, caption, y.ticks(7), dots=[_dot(at, y, row) for at, row in placed])
    plot.lines = [_bound(placed, y, WIDTH / len(placed) / 2)]
    for phase, members in groupby(enumerate(modules), key=lambda item: item[1].key.phase):
        places = [place for place, _ in members]
        start = x(places[0] - 0.5)
        plot.bands.append(Band(start, round(x(places[-1] + 0.5) - start, 1), phase))
    for number, place in _flags(result.findings, modules, step):
        if all(abs(x(place) - flag.x) >= FLAG_WIDTH for flag in plot.flags):
            plot.flags.append(Dot(x(place), y(height_of(modules[place])), "flag", str(number)))
    return plot


def _step_axis(steps: Iterable[int]) -> Linear:
    known = list(steps)
    return Linear([min(known) - 0.5, max(known) + 0.5], 0, WIDTH, whole=True)


def step_errors(result: Result) -> Plot | None:
    worst = [row for _, row in sorted(_worst_by(result.rows, lambda row: row.key.step).items())]
    if len(worst) < 2:
        return None
    x, y = _step_axis(row.key.step for row in worst), _error_axis(worst, BOTTOM, TOP)
    placed = [(x(row.key.step), row) for _, row in _thin(worst)]
    lines = [_bound(placed, y, WIDTH / len(placed) / 2)]
    dots = [_dot(at, y, row) for at, row in placed]
    return Plot(SHORT, "Worst tensor of each step", y.ticks(5), x.ticks(), lines=lines, dots=dots)


def loss_curves(result: Result) -> Plot | None:
    curves = {name: sorted(side.losses.items()) for name, side in result.sides.items()}
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return None
    lane = [] if all(math.isfinite(loss) for _, loss in points) else [Tick(TOP, NONFINITE)]
    x = _step_axis(step for step, _ in points)
    y = Linear((loss for _, loss in points), BOTTOM, TOP + LANE * len(lane))
    plot = Plot(SHORT, "Loss", y.ticks(4) + lane, x.ticks())
    for place, (name, curve) in enumerate(curves.items()):
        style = f"side{place % 2}"
        for finite, stretch in groupby(curve, key=lambda point: math.isfinite(point[1])):
            part = list(stretch)
            if finite:
                plot.lines.append(Line(_path((x(step), y(loss)) for step, loss in part), style))
            # A line hides a lone point, and has no way to show a NaN.
            for step, loss in part if len(part) <= 20 else (part[0], part[-1]):
                at, look = (y(loss), style) if finite else (TOP, "diverged")
                plot.dots.append(Dot(x(step), at, look, f"{name}, step {step}: {loss!r}"))
    return plot


def loss_difference(result: Result) -> Plot | None:
    if len(result.sides) < 2:
        return None
    first, second = (side.losses for side in list(result.sides.values())[:2])
    gaps = [(step, abs(first[step] - second[step])) for step in sorted(first.keys() & second.keys())]
    if not gaps:
        return None
    x, y = _step_axis(step for step, _ in gaps), Log((gap for _, gap in gaps), BOTTOM, TOP)
    size = math.ceil(len(gaps) / MAX_DOTS)
    shown = (min(gaps[start : start + size], key=lambda item: y(item[1])) for start in range(0, len(gaps), size))
    dots = [
        Dot(x(step), y(gap), "plain" if math.isfinite(gap) else "diverged", f"step {step}: {figure(gap)}")
        for step, gap in shown
    ]
    return Plot(SHORT, "Absolute difference of the losses", y.ticks(5), x.ticks(), dots=dots)


def sparkline(errors: Sequence[float | None], width: int, height: int) -> str:
    """A path through the nights that have an error. It spans whole decades, so that jitter stays flat."""
    known = [(place, error) for place, error in enumerate(errors) if error is not None and 0 < error < math.inf]
    x, y = Linear([0, len(errors) - 1], 2, width - 2), Log((error for _, error in known), height - 2, 2)
    return _path((x(place), y(error)) for place, error in known)
