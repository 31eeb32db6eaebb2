"""The numbers of a run that often explain an unexpected factor, such as counts of tokens or ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.pair import Pair, number, slope
from alignment.compare.shares import value_of
from alignment.dump.keys import Key
from alignment.dump.model import Dump

SHARP = 1e-5  # there are hundreds of ratios of counts, and a factor known less well would match one by chance
SMALL = 16  # a ratio of two numbers up to this one is common
CHECKS = 7  # other microbatches and steps in which a formula is tested


def microbatches(dump: Dump, step: int) -> list[int]:
    return sorted({key.micro for key in dump.tensors if key.step == step and key.micro is not None})


def batch_counts(dump: Dump, step: int, micro: int) -> dict[str, int]:
    labels, mask = (
        read_box(dump.tensors.get(Key(step, micro, "batch", name))) for name in ("labels", "attention_mask")
    )
    counts = {}
    if labels is not None:
        counts["labelled tokens"] = int((labels >= 0).sum())
    if mask is not None:
        counts |= {"unpadded tokens": int(np.count_nonzero(mask)), "positions": mask.size}
    return counts


def token_counts(pair: Pair, key: Key) -> dict[str, int]:
    dump, tensor = pair.reference.dump, pair.reference.dump.tensors[key]
    by_micro = {micro: batch_counts(dump, key.step, micro) for micro in microbatches(dump, key.step)}
    counts = {} if key.micro is None else {f"{name} in the microbatch": n for name, n in by_micro[key.micro].items()}
    for each in by_micro.values():
        for name, n in each.items():
            counts[f"{name} in the step"] = counts.get(f"{name} in the step", 0) + n
    if len(tensor.shape) == 2 and pair.sequence_axes == (1,) and (values := read_box(tensor)) is not None:
        counts["tokens that count here"] = int(np.count_nonzero(values))
    if pair.sequence_axes:
        counts["positions in a sequence"] = tensor.shape[pair.sequence_axes[0]]
    return {name: n for name, n in counts.items() if n > 1}


class Guess(NamedTuple):
    formula: str  # the same in every microbatch
    text: str
    value: float


def _scales(pair: Pair) -> Iterator[str]:
    """The module's settings that multiply its result. An epsilon or a top-k can only equal a factor by chance."""
    return (name for name in pair.reference.dump.settings.get(pair.evidence.module, {}) if name.endswith("scale"))


def _with_inverse(name: str, value: float, formula: str = "") -> Iterator[Guess]:
    yield Guess(formula or name, name, value)
    yield Guess(f"1 / {formula or name}", f"one over {name}", 1 / value)


def _multipliers(pair: Pair, key: Key) -> Iterator[Guess]:
    for name in _scales(pair):
        if value := pair.reference.setting(pair.evidence.module, name):
            yield from _with_inverse(f"the module's {name}", value)
    clip = value_of(pair.reference.dump.tensors.get(Key(key.step, None, "optimizer", "optimizer.clip_factor")))
    if clip and key.kind == "grad":
        yield from _with_inverse("the clip factor", clip)


def _of_counts(pair: Pair, key: Key) -> Iterator[Guess]:
    counts = token_counts(pair, key)
    for name, n in counts.items():
        yield from _with_inverse(f"the {n} {name}", n, name)
    for (top_name, top), (bottom_name, bottom) in itertools.permutations(counts.items(), 2):
        formula = f"{top_name} over {bottom_name}"
        yield Guess(formula, f"{top}/{bottom}: {formula}", top / bottom)
    for name, n in counts.items():
        ratios = {"N/(N-1)": n / (n - 1), "(N-1)/N": 1 - 1 / n, "(N+1)/N": 1 + 1 / n, "N/(N+1)": n / (n + 1)}
        yield from (Guess(f"{text} {name}", f"{text} for the N = {n} {name}", each) for text, each in ratios.items())
    if pair.a.ndim and (width := pair.reference.tensor.shape[-1]) > 1 and pair.a.ndim - 1 not in pair.sequence_axes:
        yield from _with_inverse(f"the square root of the width, {width}", width**0.5)


def _is_whole(factor: float, precision: float) -> bool:
    return any(math.isclose(each, round(each), rel_tol=precision) for each in (factor, 1 / factor))


def _is_common(factor: float, precision: float) -> bool:
    """A number such as 2, 3/4, 1/64 or 1.01, which many formulas give by chance."""
    for each in (factor, 1 / factor):
        simple = [2.0 ** round(math.log2(each)), float(f"{each:.1g}"), 1 + float(f"{each - 1:.1g}")]
        simple += [round(each * bottom) / bottom for bottom in range(1, SMALL + 1) if each * bottom <= SMALL + 0.5]
        if any(math.isclose(each, value, rel_tol=precision) for value in simple):
            return True
    return False


def _other_factors(pair: Pair) -> Iterator[tuple[Key, float]]:
    """The factor between the sides in the step's other microbatches, and in other steps from identical inputs."""
    keys = (key for key in pair.reference.dump.tensors if key[2:] == pair.key[2:] and key != pair.key)
    for key in itertools.islice((key for key in keys if pair.evidence.isolated or key.step == pair.key.step), CHECKS):
        a, b = (read_box(view.dump.tensors.get(key), pair.box) for view in pair.views)
        if a is not None and b is not None and a.any():
            yield key, float(slope(b, a))


def name_factor(pair: Pair, factor: float, precision: float) -> str:
    """The formula of a factor that is known to a relative `precision`; empty if the match could be chance.

    The formula must hold wherever the tensor occurs. A common number counts only if the factor varies, and the
    formula varies with it.
    """
    if factor < 0 or precision > abs(factor - 1) / 10:
        return ""
    others = list(_other_factors(pair))
    varies = any(not math.isclose(each, factor, rel_tol=4 * precision) for _, each in others)
    for guesses, is_chance in ((_multipliers, _is_whole), (_of_counts, _is_common))[: 1 + (precision <= SHARP)]:
        if not varies and is_chance(factor, precision):
            continue
        found = [guess for guess in guesses(pair, pair.key) if math.isclose(guess.value, factor, rel_tol=precision)]
        for key, each in others if found else ():
            held = {g.formula for g in guesses(pair, key) if math.isclose(g.value, each, rel_tol=4 * precision)}
            found = [guess for guess in found if guess.formula in held]
        if found:
            return found[0].text
    return ""


def setting_ratio(pair: Pair, factor: float, precision: float) -> str:
    """A scale whose two values are in that ratio."""
    for name in _scales(pair):
        first, second = (view.setting(pair.evidence.module, name) for view in pair.views)
        if first and second and first != second and math.isclose(second / first, factor, rel_tol=precision):
            return f"{name}: {pair.each(number(first), number(second))}"
    return ""
