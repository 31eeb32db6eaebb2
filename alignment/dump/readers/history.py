"""A run's logged numbers: the series of all its files joined, and checked for steps that are missing."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from alignment.dump.model import Dump, LeftOut
from alignment.dump.readers.options import ReadOptions, ignore_flag
from alignment.dump.readers.series import Column, Series
from alignment.dump.readers.terms import LOSS, is_loss, is_occasional, term_of
from alignment.errors import AlignError

COMMON_STEPS = "pass --common-steps to compare the steps that both sides logged"
_FLOAT32_STEP = 2.0**-23


@dataclass
class History:
    path: Path
    formats: frozenset[str]
    columns: dict[str, Column]  # by term, each sorted by step
    steps: np.ndarray  # at which the trainer logged
    interval: int = 1
    means: bool | None = None  # as in Series
    from_zero: bool = False
    blank: dict[str, np.ndarray] = field(default_factory=dict)  # by term, as in Series
    notes: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


def history_of(path: Path, files: list[Series], options: ReadOptions) -> History:
    parts: dict[str, list[tuple[Series, Column]]] = defaultdict(list)
    for series in files:
        for term, column in series.columns():
            parts[term].append((series, column))
    columns = {term: _join(path, term, found) for term, found in parts.items()}
    blank = _blank_steps(files, columns)
    regular = [term for term in (*columns, *blank) if not is_occasional(term)] or list(columns)
    if not regular:
        raise AlignError(f"{path}: holds no training loss" + (" that is not ignored" if options.ignore else ""))
    lead = LOSS if LOSS in regular else next(filter(is_loss, regular), regular[0])
    steps = np.union1d(columns[lead].steps if lead in columns else blank[lead], blank.get(lead, [])).astype(np.int64)
    means = {series.means for series, _ in parts[lead]}
    history = History(path, frozenset(series.format for series in files), columns, steps, blank=blank)
    history.means = means.pop() if len(means) == 1 else None
    history.notes = [note for series in files for note in series.notes]
    history.left_out = [*_unused(path, files), *_unfinished(path, parts[lead], options)]
    if steps[0] == 0:
        _count_from_one(history)
    _check_steps(history, files, options)
    return history


def history_of_dump(dump: Dump) -> History:
    """A dump holds MTP's loss for each microbatch. Trainers log the mean of these."""
    found: dict[tuple[str, str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for key, tensor in dump.tensors.items():
        term = term_of(key.name) if key.kind in ("loss", "optimizer") else None
        if term and tensor.size == 1 and tensor.has_values and (key.micro is None or term.startswith("mtp_loss")):
            found[term, key.name, tensor.dtype][key.step].append(float(tensor.read().item()))
    columns, notes = {}, []
    for (term, native, dtype), by_step in found.items():
        values = np.array([sum(each) / len(each) for each in by_step.values()])
        columns[term] = Column(native, np.array(list(by_step)), values, np.zeros(len(values)), dtype)
        if max(map(len, by_step.values())) > 1:
            notes.append(f"{native} of {dump.path} is taken as the mean of a step's microbatches")
    if LOSS not in columns:
        raise AlignError(f"{dump.path}: holds no step's loss to compare with a loss file")
    return History(dump.path, frozenset([dump.format]), columns, columns[LOSS].steps, means=False, notes=notes)


def name_in(root: Path, file: Path) -> str:
    """What --ignore calls a file."""
    return file.relative_to(root).as_posix() if root in file.parents else file.name


def _join(root: Path, term: str, parts: list[tuple[Series, Column]]) -> Column:
    """Several ranks or files may report a step, but they must agree. The most precise of them is kept."""
    steps, values, resolution = (np.concatenate(each) for each in zip(*(c[1:4] for _, c in parts), strict=True))
    joined = Column(parts[0][1].native, steps, values, resolution)
    if (np.diff(steps) > 0).all():
        return joined
    source = np.repeat(np.arange(len(parts)), [len(column.steps) for _, column in parts])
    order = np.lexsort((resolution, np.isfinite(values), steps))
    first = np.diff(steps[order], prepend=-1) > 0
    best = order[first][np.cumsum(first) - 1]
    one, other = values[best], values[order]
    with np.errstate(all="ignore"):
        slack = (resolution[best] + resolution[order]) / 2 + _FLOAT32_STEP * np.abs(one)
        close = (np.abs(one - other) <= slack) & (resolution[best] != resolution[order]) & np.isfinite(one)
    paths = np.unique([str(series.path) for series, _ in parts], return_inverse=True)[1][source]
    spoilt = ~np.isfinite(one) & ((paths[best] == paths[order]) | ~np.isfinite(other))  # a file's NaN always counts
    agree = close | (one == other) | spoilt
    if agree.all():
        return joined.take(order[first])
    at = agree.argmin()
    kept, odd = (parts[source[index[at]]][0].path for index in (best, order))
    problem = f"step {steps[order[at]]} appears twice, with {term} {one[at]} and {other[at]}; are these two runs?"
    if kept != odd:
        raise AlignError(
            f"{kept} and {odd}: {problem} To read only the first file, pass {ignore_flag(name_in(root, odd))}"
        )
    raise AlignError(f"{kept}: {problem}" + (f" To leave it out, pass {ignore_flag(term)}" if term != LOSS else ""))


def _blank_steps(files: list[Series], columns: dict[str, Column]) -> dict[str, np.ndarray]:
    found: dict[str, list[int]] = defaultdict(list)
    for series in files:
        for key, steps in series.blank.items():
            found[series.term_of(key)] += steps
    blank = {term: np.setdiff1d(steps, columns[term].steps if term in columns else []) for term, steps in found.items()}
    return {term: steps for term, steps in blank.items() if steps.size and not is_occasional(term)}


def _unused(root: Path, files: list[Series]) -> Iterator[LeftOut]:
    if fields := dict.fromkeys(name for series in files for name in series.other_fields if name):
        yield LeftOut(f"{root}: fields that are not a loss, a norm or the learning rate: {', '.join(fields)}", False)
    if ignored := dict.fromkeys(name for series in files for name in series.ignored):
        yield LeftOut(f"{root}: ignored as asked: {', '.join(ignored)}", False)
    for series in files:
        for key, doubt in series.doubts.items():
            yield LeftOut(f"{series.path}: {doubt}. To leave it out, pass {ignore_flag(series.term_of(key))}", True)


def _unfinished(root: Path, parts: list[tuple[Series, Column]], options: ReadOptions) -> Iterator[LeftOut]:
    """Attempts that stopped early, which a longer attempt must not hide. An attempt that was resumed is fine."""
    spans = [(series, int(column.steps.min()), int(column.steps.max()), column) for series, column in parts]
    if not spans:
        return
    longest, _, last, _ = max(spans, key=lambda span: span[2])
    for series, start, end, column in spans:
        stop = int(column.steps[-1])
        if stop < end and np.count_nonzero(column.steps == stop) > 1:
            text = f"{series.path}: after step {end} it starts again, and stops at step {stop}"
            yield LeftOut(f"{text}; if that is enough, pass --steps {stop}", stop < (options.steps or end))
        resumed = any(start < later and end < until for _, later, until, _ in spans)
        snapshot = re.fullmatch(r"checkpoint-\d+", series.path.parent.name)
        interval = int(np.diff(np.unique(column.steps)).max(initial=1))
        if end + interval <= last and not resumed and not snapshot:
            yield LeftOut(
                f"{series.path}: it stops at step {end}, and {longest.path} goes on to step {last}. If it is from an"
                f" earlier attempt, pass {ignore_flag(name_in(root, series.path))}",
                end < (options.steps or last),
            )


def _count_from_one(history: History) -> None:
    history.from_zero, history.steps = True, history.steps + 1
    history.columns = {term: column._replace(steps=column.steps + 1) for term, column in history.columns.items()}
    history.blank = {term: steps + 1 for term, steps in history.blank.items()}
    history.notes.append(f"{history.path} counts steps from 0; its step 0 is called step 1 here")


def _pattern(steps: np.ndarray, planned: int | None) -> range:
    """The steps that a logging interval gives. Trainers log the first and last steps whatever the interval is."""
    last = int(steps[-1])
    inner = steps[steps != 1]
    if len(inner) > 2 and planned in (None, last):
        inner = inner[:-1]
    if len(inner) > 1 and last - len(steps) > 1:  # a single gap is a lost line, not a pattern
        if (interval := int(np.gcd.reduce(inner))) > 1:
            return range(interval, last + 1, interval)
        if steps[0] == 1:
            return range(1, last + 1, int(np.gcd.reduce(inner - 1)))
    return range(1, last + 1)


def _first_missing(expected: range, steps: np.ndarray) -> int | None:
    # Among one more steps than there are, one must be missing. A damaged file may promise a billion.
    missing = np.setdiff1d(np.array(expected[: len(steps) + 1], np.int64), steps)
    return int(missing[0]) if missing.size else None


def _check_steps(history: History, files: list[Series], options: ReadOptions) -> None:
    path, last = history.path, int(history.steps[-1])
    planned = max((series.planned for series in files if series.planned), default=None)
    promises = [series.promised for series in files if series.promised is not None]
    expected = min(promises, key=lambda steps: steps.step) if promises else _pattern(history.steps, planned)
    interval = history.interval = expected.step
    # No record is due between the last one and the end of the interval.
    reached = max(last, min(planned or last, last + interval - 1))
    if options.steps and reached < options.steps:
        raise AlignError(f"{path}: {options.steps} steps are required, but it ends at step {last}")
    if missing := _first_missing(range(expected.start, last + 1, interval), history.steps):
        if not options.common_steps:
            raise AlignError(f"{path}: step {missing} is missing; if it was not meant to be logged, {COMMON_STEPS}")
        history.left_out.append(LeftOut(f"{path}: steps that it did not log, the first being {missing}", False))
    if planned and reached < planned and not options.steps:
        raise AlignError(
            f"{path}: truncated: it ends at step {last} of {planned};"
            f" if the run was meant to stop there, pass --steps {last}"
        )
    if interval > 1:
        history.notes.append(f"{path} has a loss only every {interval} steps")
    if last < reached:
        history.left_out.append(LeftOut(f"{path}: the steps after {last} of {planned}, which it did not log", False))
