"""A side's pipeline schedule, from its Chrome trace: one lane for each rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

from alignment.errors import AlignError
from alignment.files import parse_json, read_text
from alignment.report.plots import WIDTH
from alignment.report.scales import Linear, Tick
from alignment.validation import validate

MAX_BARS = 2000


class _Place(BaseModel):
    step: int = 0
    microbatch: int | None = None
    chunk: int | None = None


class _Event(BaseModel):
    name: str = ""
    pid: int = 0
    ts: FiniteFloat  # microseconds
    dur: FiniteFloat = Field(ge=0)
    args: _Place = _Place()


class Bar(NamedTuple):
    x: float
    width: float
    style: str
    label: str
    title: str


@dataclass
class Timeline:
    side: str
    caption: str
    lanes: dict[int, list[Bar]] = field(default_factory=dict)  # by rank
    ticks: list[Tick] = field(default_factory=list)


def _read_events(path: Path) -> list[_Event]:
    trace: Any = parse_json(read_text(path), path.name)
    items = trace.get("traceEvents") if isinstance(trace, dict) else trace
    spans = [item for item in items if isinstance(item, dict) and item.get("ph") == "X"] if type(items) is list else []
    if not spans:
        raise AlignError(f"{path.name}: holds no complete events")
    return [validate(_Event, item, path.name) for item in spans]


def _bar(event: _Event, start: float, x: Linear) -> Bar:
    left = x((event.ts - start) / 1000)
    width = max(round(x((event.ts + event.dur - start) / 1000) - left, 1), 1.0)
    style = next((word for word in ("forward", "backward") if word in event.name.lower()), "other")
    place = ", ".join(f"{name} {value}" for name, value in event.args if value is not None)
    label = "" if event.args.microbatch is None or width < 16 else str(event.args.microbatch)
    return Bar(left, width, style, label, f"{event.name}: {place}\n{event.dur / 1000:.3f} ms")


def draw_timeline(side: str, path: Path) -> Timeline:
    """The last step, since the first is mostly warm-up. A bad trace costs the page its timeline, and no more."""
    try:
        events = _read_events(path)
    except AlignError as error:
        return Timeline(side, f"The trace cannot be drawn: {error}")
    step = max(event.args.step for event in events)
    events = sorted((event for event in events if event.args.step == step), key=lambda event: event.ts)
    cut = f", the first {MAX_BARS:,} of {len(events):,} events" if len(events) > MAX_BARS else ""
    events = events[:MAX_BARS]
    start = events[0].ts
    x = Linear([0, max(event.ts + event.dur - start for event in events) / 1000], 0, WIDTH)
    ticks = [Tick(tick.at, f"{tick.label} ms") for tick in x.ticks(8)]
    timeline = Timeline(side, f"step {step}{cut}", ticks=ticks)
    for event in sorted(events, key=lambda event: event.pid):
        timeline.lanes.setdefault(event.pid, []).append(_bar(event, start, x))
    return timeline
