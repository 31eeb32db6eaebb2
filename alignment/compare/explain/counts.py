"""The numbers of a run that a stray factor tends to be made of."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.pair import Pair, number
from alignment.dump.keys import Key
from alignment.dump.model import Dump

SHARP = 1e-5  # there are hundreds of ratios of counts, and a factor known less well would match one by chance
PARALLEL_SIZES = ("tp", "ep", "dp", "pp", "cp")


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


def token_counts(pair: Pair) -> dict[str, int]:
    key, dump = pair.key, pair.reference.dump
    by_micro = {micro: batch_counts(dump, key.step, micro) for micro in microbatches(dump, key.step)}
    counts = (
        {f"{name} in the microbatch": n for name, n in by_micro.get(key.micro, {}).items()}
        if key.micro is not None
        else {}
    )
    for each in by_micro.values():
        for name, n in each.items():
            counts[f"{name} in the step"] = counts.get(f"{name} in the step", 0) + n
    if pair.a.ndim == 2 and pair.sequence_axes == (1,) and pair.a.shape == pair.reference.tensor.shape:
        counts["tokens that count here"] = int(np.count_nonzero(pair.a))
    if pair.sequence_axes:
        counts["positions in a sequence"] = pair.reference.tensor.shape[pair.sequence_axes[0]]
    return {name: n for name, n in counts.items() if n > 1}


def _sizes(pair: Pair) -> Iterator[tuple[str, float]]:
    for view in pair.views:
        parallel = view.dump.info.get("parallel")
        for name, size in parallel.items() if isinstance(parallel, dict) else ():
            if name in PARALLEL_SIZES and type(size) is int:
                yield f"the {name.upper()} size", size
    for name in pair.reference.dump.settings.get(pair.evidence.module, {}):
        if value := pair.reference.setting(pair.evidence.module, name):
            yield f"the module's {name}", value
    yield "the number of microbatches", len(microbatches(pair.reference.dump, pair.key.step))
    clip = read_box(pair.reference.dump.tensors.get(Key(pair.key.step, None, "optimizer", "optimizer.clip_factor")))
    if clip is not None and clip.size == 1 and pair.key.phase == "backward":
        yield "the clip factor", clip.item()


def _plain_names(pair: Pair) -> Iterator[tuple[str, float]]:
    for name, size in _sizes(pair):
        if size > 0 and size != 1:
            yield from ((name, size), (f"one over {name}", 1 / size))


def _count_names(pair: Pair) -> Iterator[tuple[str, float]]:
    counts = token_counts(pair)
    for name, n in counts.items():
        yield from ((f"the {n} {name}", n), (f"one over the {n} {name}", 1 / n))
    for (top_name, top), (bottom_name, bottom) in itertools.permutations(counts.items(), 2):
        yield f"{top}/{bottom}: {top_name} over {bottom_name}", top / bottom
    for name, n in counts.items():
        for text, ratio in (
            ("N/(N-1)", n / (n - 1)),
            ("(N-1)/N", 1 - 1 / n),
            ("(N+1)/N", 1 + 1 / n),
            ("N/(N+1)", n / (n + 1)),
        ):
            yield f"{text} for the N = {n} {name}", ratio
    if pair.a.ndim and (width := pair.reference.tensor.shape[-1]) > 1 and pair.a.ndim - 1 not in pair.sequence_axes:
        yield from (
            (f"the square root of the width, {width}", width**0.5),
            (f"one over the square root of the width, {width}", width**-0.5),
        )


def name_factor(pair: Pair, factor: float, precision: float) -> str:
    """What a factor, known to a relative `precision`, equals; empty if nothing."""

    def matching(names: Iterator[tuple[str, float]]) -> list[str]:
        return list(dict.fromkeys(name for name, value in names if math.isclose(value, factor, rel_tol=precision)))

    if precision > abs(factor - 1) / 10:
        return ""
    if names := matching(_plain_names(pair)):
        return " and ".join(names)
    return next(iter(matching(_count_names(pair))), "") if precision <= SHARP else ""


def setting_ratio(pair: Pair, factor: float, precision: float) -> str:
    """A setting whose two values are in that ratio."""
    module = pair.evidence.module
    for name in pair.reference.dump.settings.get(module, {}):
        first, second = (view.setting(module, name) for view in pair.views)
        if first and second and first != second and math.isclose(second / first, factor, rel_tol=precision):
            return f"{name}: {pair.each(number(first), number(second))}"
    return ""
