"""Lining up the logged numbers of two runs: their steps, and their terms.

Terms. A NaN, Inf or null in any term diverges, even if only one side logs that term. So does a Megatron line without
its main or MTP loss. A NaN or Inf in another field gives exit status 2 until `--ignore FIELD`. A loss that is printed
outside the step lines is listed, and a NaN or an infinite loss or norm there gives 2 until `--ignore printed:NAME`. A
training loss that only one side logs gives 2, and so does any term that only one of two files of the same format has;
beside anchors, or in a dump, it is only listed. Between two formats, learning rates that are one step apart are only
listed. Numbers get float32's limit if they are rounded or all are float32 numbers, and otherwise float64's.

Steps. A log may be kept every N steps, and a step 0 is called step 1. Several files are joined, and must agree where
they overlap. These give exit status 2, even when both sides are alike:

- a missing step, `"nan"` in golden values, or an empty cell in a CSV, unless `--common-steps` is given;
- a log that ends before the last step that it announces, or in a crash, unless `--steps N` is given;
- means of N steps on one side only, or a step that appears twice with different numbers;
- a `loss.json` with an `owning_cli_exit_code` other than 0, or a `stage` other than `complete`, `completed`,
  `training_complete` or `training_callback_complete`.

Of more than 10,000 numbers, all are compared and counted, but only the first and the worst of each term get a row.
"""

from __future__ import annotations

import numpy as np

from alignment.dump.model import LeftOut
from alignment.dump.readers.history import COMMON_STEPS, History
from alignment.dump.readers.options import ReadOptions, ignore_flag
from alignment.dump.readers.series import Column
from alignment.dump.readers.terms import COUNTS, LOSS, LR, is_loss, is_occasional
from alignment.errors import AlignError

_OF_ONE_TRAINER = {"Megatron log", "PaddleFormers log", "trainer_state.json", "golden values"}
_FEW_ULPS = 4 * 2.0**-23  # of float32, relative


def pair_histories(a: History, b: History, options: ReadOptions, *, anchors: bool) -> None:
    """Keep in each history what the other one has too. `anchors` says that the losses' hashes are also compared."""
    _check_intervals(a, b)
    _match_ends(a, b, options)
    _match_steps(a, b, options)
    _drop_blank(a, b, options)
    for one, other in ((a, b), (b, a)):
        _drop_lone_terms(one, other, anchors)
    _drop_equal_counts(a, b)
    _settle_learning_rate(a, b)


def _check_intervals(a: History, b: History) -> None:
    for one, other in ((a, b), (b, a)):
        if one.means and one.interval > 1 and (other.interval != one.interval or other.means is False):
            odd = np.setdiff1d(other.steps, one.steps)
            raise AlignError(
                f"{one.path}: " + (f"step {odd[0]} is missing: " if odd.size else "") + f"it logs the mean loss of"
                f" {one.interval} steps, and {other.path} does not; log every step on both sides"
            )


def _keep(history: History, steps: np.ndarray) -> None:
    """Evaluations between the first and last of `steps` stay."""
    history.steps = np.intersect1d(history.steps, steps)
    history.blank = {term: np.intersect1d(blank, steps) for term, blank in history.blank.items()}
    for term, column in history.columns.items():
        within = (steps[0] - history.interval <= column.steps) & (column.steps < steps[-1] + history.interval)
        kept = within if is_occasional(term) else np.isin(column.steps, steps)
        # Not even a step that is left out may hide a NaN.
        history.columns[term] = column.take(kept | (~np.isfinite(column.values) & (column.steps <= steps[-1])))


def _match_ends(a: History, b: History, options: ReadOptions) -> None:
    """Past the steps that are required, the longer is cut to the shorter."""
    shorter, longer = sorted((a, b), key=lambda history: history.steps[-1])
    end, last = int(shorter.steps[-1]), int(longer.steps[-1])
    if end == last:
        return
    if not options.steps and end + shorter.interval <= last:
        shifted = longer.from_zero and not shorter.from_zero
        raise AlignError(
            f"{shorter.path}: truncated? It ends at step {end}, and {longer.path} at step {last}"
            + (" (its step 0 counts as step 1)" if shifted else "")
            + f"; pass --steps {end} if that many are enough"
        )
    if options.steps or options.common_steps or np.isin(longer.steps[:-1], shorter.steps).all():
        if longer.steps[0] > end:
            raise AlignError(f"{a.path} and {b.path} have no step in common")
        _keep(longer, longer.steps[longer.steps <= end])
        a.notes.append(f"{longer.path} goes on to step {last}; steps after {end} were not compared")
        a.left_out.append(LeftOut(f"{longer.path}: the steps after {end}", False))


def _match_steps(a: History, b: History, options: ReadOptions) -> None:
    odd, common = np.setxor1d(a.steps, b.steps), np.intersect1d(a.steps, b.steps)
    if not odd.size:
        return
    if not common.size:
        raise AlignError(f"{a.path} and {b.path} have no step in common")
    if not options.common_steps:
        lacking = b if odd[0] in a.steps else a
        raise AlignError(f"{lacking.path}: step {odd[0]} is missing; log every step on both sides, or {COMMON_STEPS}")
    for history in (a, b):
        if (alone := np.setdiff1d(history.steps, common)).size:
            a.left_out.append(LeftOut(f"{history.path}: {_steps(alone)}, which the other side did not log", False))
        _keep(history, common)


def _steps(steps: np.ndarray) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"{len(steps):,} steps from {steps[0]} to {steps[-1]}"


def _drop_blank(a: History, b: History, options: ReadOptions) -> None:
    for history in (a, b):
        for term, steps in history.blank.items():
            if not steps.size:
                continue
            text = f'{history.path}: {term} is "nan" or empty at {_steps(steps)}'
            if not options.common_steps:
                text += f". In this format align cannot tell a NaN from a step that was not logged; {COMMON_STEPS}"
            history.left_out.append(LeftOut(text, not options.common_steps))
            for side in (a, b):
                if column := side.columns.get(term):
                    side.columns[term] = column.take(~np.isin(column.steps, steps) | ~np.isfinite(column.values))
    for history in (a, b):
        history.columns = {term: column for term, column in history.columns.items() if column.steps.size}


def _drop_lone_terms(one: History, other: History, anchors: bool) -> None:
    """Drop the terms that only one side logs, except those with a NaN."""
    for term, column in list(one.columns.items()):
        theirs = other.columns.get(term)
        alone = ~np.isin(column.steps, theirs.steps if theirs else []) & np.isfinite(column.values)
        if not alone.any():
            continue
        one.columns[term] = column.take(~alone)
        # Each trainer has its own habits of logging. Only a loss term that it trains on is expected of both.
        trained = is_loss(term) and not is_occasional(term) and not anchors and one.formats != {"dump"}
        matters = term not in COUNTS and (
            trained or (one.formats == other.formats and not anchors) or (bool(theirs) and not is_occasional(term))
        )
        where = f" at {_steps(column.steps[alone])}" if not alone.all() or theirs else ""
        advice = f". If that is expected, pass {ignore_flag(term)}" if matters else ""
        one.left_out.append(LeftOut(f"{one.path}: {term}{where}, which {other.path} does not log{advice}", matters))
    one.columns = {term: column for term, column in one.columns.items() if column.steps.size}


def _drop_equal_counts(a: History, b: History) -> None:
    """Unequal counts are a difference, but equal counts do not show that the runs agree."""
    shared = [term for term in COUNTS if term in a.columns and term in b.columns]
    equal = [term for term in shared if _agree(a.columns[term], b.columns[term])]
    for term in equal:
        del a.columns[term], b.columns[term]
    if equal:
        a.left_out.append(LeftOut(f"not counted, but the same on both sides: {', '.join(equal)}", False))


def _agree(a: Column, b: Column, shift: int = 0) -> bool:
    """Whether the numbers are equal except for printing and a few ULPs, with `a` that many records ahead."""
    if not np.array_equal(a.steps, b.steps):
        return False
    places = np.arange(len(a.steps) - shift)
    a, b = a.take(places + shift), b.take(places)
    with np.errstate(all="ignore"):
        slack = (a.resolution + b.resolution) / 2 + _FEW_ULPS * np.abs(a.values)
        return bool((np.isfinite(a.values) & (np.abs(a.values - b.values) <= slack)).all())


def _one_step_apart(a: Column, b: Column, interval: int) -> bool:
    """Whether one schedule could give both, if they were read one step apart."""
    if len(a.steps) == 1:
        return True
    if interval == 1:
        return _agree(a, b, 1) or _agree(b, a, 1)
    slopes = np.abs(np.diff(a.values, prepend=0, append=a.values[-1])) / interval
    slack = 2 * np.maximum(slopes[:-1], slopes[1:]) + (a.resolution + b.resolution) / 2
    return bool((np.abs(a.values - b.values) <= slack).all())


def _settle_learning_rate(a: History, b: History) -> None:
    """Some trainers log the rate that a step used, and some the rate that the next step will use."""
    if LR not in a.columns or LR not in b.columns or _agree(one := a.columns[LR], other := b.columns[LR]):
        return
    finite = np.isfinite(one.values).all() and np.isfinite(other.values).all()
    if not finite or (a.formats == b.formats and a.formats <= _OF_ONE_TRAINER):
        return
    if _one_step_apart(one, other, max(a.interval, b.interval)):
        del a.columns[LR], b.columns[LR]
        doubtful = a.formats == b.formats or len(one.steps) == 1
        text = "the learning rates differ, but one side may log the rate of the next step"
        a.left_out.append(LeftOut(text + f". If it does, pass {ignore_flag(LR)}" * doubtful, doubtful))


def set_aside_printed(a: History, b: History, *, other_evidence: bool) -> None:
    """If there are exact numbers too, rounded numbers that agree get no rows: those could never be bitwise equal."""
    shared = [term for term in a.columns if term in b.columns]
    rounded = [term for term in shared if a.columns[term].resolution.any() or b.columns[term].resolution.any()]
    exact = other_evidence or (LOSS in shared and LOSS not in rounded)
    if exact and rounded and all(_agree(a.columns[term], b.columns[term]) for term in rounded):
        for term in rounded:
            del a.columns[term], b.columns[term]
        a.notes.append(
            f"also checked, and not counted: the logged {', '.join(rounded)}. They agree as far as they were printed,"
            " which cannot show equal bits"
        )
