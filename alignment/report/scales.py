"""Axes: from a value to a position in a drawing."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

LANE = 20  # the room beyond a logarithmic axis for the values that it cannot hold
NONFINITE = "NaN, inf"
_HUGE = 1e300  # positions are clamped here, so that a range never overflows


class Tick(NamedTuple):
    at: float
    label: str


class Linear:
    """Values that are not finite are left out of the range, and have no position."""

    def __init__(self, values: Iterable[float], start: float, end: float, *, whole: bool = False) -> None:
        finite = [_clamp(value) for value in values if math.isfinite(value)] or [0.0]
        self.low, self.high = min(finite), max(finite)
        if self.high - self.low <= max(abs(self.high) * 1e-9, 1 / _HUGE):
            margin = max(abs(self.high) * 0.05, 1.0)
            self.low, self.high = self.low - margin, self.high + margin
        self.start, self.end, self.whole = start, end, whole

    def __call__(self, value: float) -> float:
        return round(self.start + (_clamp(value) - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, about: int = 5) -> list[Tick]:
        rough = (self.high - self.low) / about
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        step = max(step, 1) if self.whole else step
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [Tick(self(n * step), f"{n * step:.8g}") for n in multiples]


class Log:
    """A vertical axis of magnitudes. Zero has a lane below it; NaN and infinity share one above."""

    def __init__(self, values: Iterable[float], bottom: float, top: float) -> None:
        known = list(values)
        exponents = [math.log10(value) for value in known if 0 < value < math.inf]
        self.scaled = bool(exponents)
        self.low = math.floor(min(exponents, default=0))
        self.high = max(math.ceil(max(exponents, default=0) + 0.01), self.low + 1)
        self.zero = bottom if any(value <= 0 for value in known) else None
        self.beyond = top if any(not math.isfinite(value) for value in known) else None
        self.bottom = bottom if self.zero is None else bottom - LANE
        self.top = top if self.beyond is None else top + LANE

    def __call__(self, value: float) -> float:
        if not math.isfinite(value):
            return self.top - LANE
        return self._at(math.log10(value)) if value > 0 else self.bottom + LANE

    def _at(self, exponent: float) -> float:
        return round(self.bottom + (exponent - self.low) / (self.high - self.low) * (self.top - self.bottom), 1)

    def ticks(self, about: int = 6) -> list[Tick]:
        stride = math.ceil((self.high - self.low) / about)
        powers = [n for n in range(self.low, self.high + 1) if n % stride == 0 and self.scaled]
        lanes = [Tick(at, label) for at, label in ((self.zero, "0"), (self.beyond, NONFINITE)) if at is not None]
        return [Tick(self._at(n), f"1e{n}" if n else "1") for n in powers] + lanes


def _clamp(value: float) -> float:
    return max(-_HUGE, min(_HUGE, value))
