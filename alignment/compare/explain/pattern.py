"""What can still be said when no hypothesis fits."""

from __future__ import annotations

import math

import numpy as np

from alignment.compare.explain.confined import along, only_within, ranges, wrong_elements
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, norm, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.explain.rounding import narrower_types
from alignment.dump.dtypes import roundoff


def _can_matter(pair: Pair, name: str, first: object, second: object) -> bool:
    if name == "eps":
        return False  # where it is the cause, recomputing the norm shows it
    if isinstance(first, int | float) and isinstance(second, int | float):
        return not math.isclose(first, second, rel_tol=min(pair.error / 100, 0.01))
    return first != second


@hypothesis(Group.PARTS, rank=110)
def setting(pair: Pair) -> Cause | None:
    """The one hypothesis that the tensors cannot confirm, and it says so."""
    module = pair.evidence.module
    # A setting that matters shows going forward, and not before the module has run.
    if pair.key.phase != "forward" or (pair.key.kind, pair.key.name) == ("input", module):
        return None
    first, second = (view.dump.settings.get(module, {}) for view in pair.views)
    found = [
        f"{name}: {pair.each(*(number(v) if isinstance(v, float) else v for v in (value, second[name])))}"
        for name, value in first.items()
        if name in second and _can_matter(pair, name, value, second[name])
    ]
    return Cause("setting", f"{'; '.join(found)} (declared; not confirmed on the tensors)") if found else None


def describe(pair: Pair) -> Cause:
    if pair.a.size == 1:
        return Cause("unknown", f"unknown; {pair.each(number(pair.a.item()), number(pair.b.item()))}")
    return Cause("unknown", f"unknown; {', '.join(part for part in (_extent(pair), _character(pair)) if part)}")


def _extent(pair: Pair) -> str:
    wrong, live = wrong_elements(pair), (pair.a != 0) | (pair.b != 0)
    text = f"{wrong.sum():,} of {live.sum():,} {'' if live.all() else 'non-zero '}elements differ"
    for axis in range(wrong.ndim):
        region = along(wrong, axis)
        if region.sum() < 0.9 * along(live, axis).sum() and only_within(pair, region):
            return f"{text}, at {pair.unit(axis)}s {ranges(np.flatnonzero(region) + pair.box[axis].start)} only"
    return text


def _character(pair: Pair) -> str:
    factor = float(slope(pair.b, pair.a))
    cosine = factor * norm(pair.a) / (norm(pair.b) or 1.0)
    if abs(cosine) < 0.3:
        return "and the two sides are nearly unrelated"
    if norm(factor * pair.a - pair.b) < 0.7 * pair.gap:
        digits = max(3, 2 - int(math.log10(pair.error)))
        return f"and on the whole {pair.other.name} is {factor:.{digits}g} times {pair.reference.name}"
    for dtype in narrower_types(pair):
        if "float8" not in dtype and roundoff(dtype) / 5 <= pair.error <= 2 * roundoff(dtype):
            return f"by about as much as one rounding to {dtype} inside the module would give"
    return ""
