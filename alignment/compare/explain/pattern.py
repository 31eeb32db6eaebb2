"""What can still be said when no hypothesis fits."""

from __future__ import annotations

import math

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.confined import along, only_within, ranges, wrong_elements
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View, norm, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.explain.related import one_sided_source


def _can_matter(pair: Pair, name: str, first: object, second: object) -> bool:
    if name == "eps":
        return False  # where it is the cause, recomputing the norm shows it
    if isinstance(first, int | float) and isinstance(second, int | float):
        return not math.isclose(first, second, rel_tol=min(pair.error / 100, 0.01))
    return first != second


def _is_harmless_elsewhere(pair: Pair, name: str) -> bool:
    """Whether another module agrees although it declares the same two values. They then mean the same."""
    module, dumps = pair.evidence.module, [view.dump for view in pair.views]
    for other in dumps[0].settings.keys() - {module}:
        if all(dump.settings.get(other, {}).get(name) == dump.settings[module][name] for dump in dumps):
            key = pair.key._replace(name=other + pair.key.name.removeprefix(module))
            a, b = (read_box(dump.tensors.get(key), pair.box) for dump in dumps)
            if a is not None and b is not None and a.shape == b.shape and pair.fits(a, b):
                return True
    return False


@hypothesis(Group.PARTS, rank=110)
def setting(pair: Pair) -> Cause | None:
    """The sides declare different settings. The tensors cannot confirm this cause, and its text says so."""
    module = pair.evidence.module
    # A setting that matters shows going forward, and not before the module has run.
    if pair.key.phase != "forward" or (pair.key.kind, pair.key.name) == ("input", module):
        return None
    first, second = (view.dump.settings.get(module, {}) for view in pair.views)
    found = [
        f"{name}: {pair.each(*(number(v) if isinstance(v, float) else v for v in (value, second[name])))}"
        for name, value in first.items()
        if name in second and _can_matter(pair, name, value, second[name]) and not _is_harmless_elsewhere(pair, name)
    ]
    return Cause("setting", f"{'; '.join(found)} (declared; not confirmed on the tensors)") if found else None


def describe(pair: Pair) -> Cause:
    if pair.a.size == 1:
        return Cause("unknown", f"unknown; {pair.each(number(pair.a.item()), number(pair.b.item()))}")
    extent = _extent(pair)
    cause = pair.relation("unknown", lambda this, that: f"unknown; {extent}{_character(pair, this, that)}")
    return cause.plus(f"; {copied}") if (copied := one_sided_source(pair)) else cause


def _extent(pair: Pair) -> str:
    wrong, live = wrong_elements(pair), (pair.a != 0) | (pair.b != 0)
    text = f"{wrong.sum():,} of {live.sum():,} {'' if live.all() else 'non-zero '}elements differ"
    for axis in range(wrong.ndim):
        region = along(wrong, axis)
        if region.sum() < 0.9 * along(live, axis).sum() and only_within(pair, region):
            return f"{text}, at {pair.unit(axis)}s {ranges(np.flatnonzero(region) + pair.box[axis].start)} only"
    return text


def _character(pair: Pair, this: View, that: View) -> str:
    factor = float(slope(this.values, that.values))
    cosine = factor * norm(that.values) / (norm(this.values) or 1.0)
    if abs(cosine) < 0.3:
        return ", and the two sides are nearly unrelated"
    if abs(cosine) > 0.9 and norm(factor * that.values - this.values) < 0.7 * pair.gap:
        digits = max(3, 2 - int(math.log10(min(pair.error, 1.0))))
        return f", and on the whole {this.name} is {factor:.{digits}g} times {that.name}"
    return ""
