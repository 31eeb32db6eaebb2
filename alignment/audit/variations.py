"""Changes to a run that must leave its results as they are."""

from __future__ import annotations

import dataclasses
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from alignment.audit.subject import Setup, Subject
from alignment.case.layout import layout_problems, pad_multiple
from alignment.case.plan import DEFAULT_VOCABULARY, problems_of
from alignment.files import write_atomic
from alignment.report.wording import count, layout_words
from alignment.spec.backends import BACKENDS
from alignment.spec.job import IGNORED_LABEL, Parallel

_MORE_PADDING = 4  # positions, at least
_A_COMMAND = "align cannot change how a command trains"
# Both libraries' recipes have these keys. Without them, neither recomputes a whole layer.
_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class NotApplicableError(Exception):
    """The side cannot be run in the way that a check needs. The message says why."""


class Rows(NamedTuple):
    """The first step's batch, as `[microbatch, row, ...]`."""

    input_ids: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Variation:
    plain: Setup
    varied: Setup
    detail: str  # the varied run against the plain one
    cause: str  # of a difference
    kind: str  # of that cause
    rows: Rows | None = None  # of the varied run, where they are other than the plain run's
    # By the varied run's microbatch and row, how many leading tokens must keep their values. None: every position.
    kept: np.ndarray | None = None
    has_other_tokens: bool = False  # so that only the forward pass can be compared
    sign: str = ""  # the entry of the varied dump's `info` that shows that the change took effect

    def runs(self, name: str) -> list[tuple[str, Setup]]:
        """The two setups, each with a label for its folder."""
        return [(f"{name}.plain", self.plain), (name, self.varied)]


def _rows(subject: Subject) -> Rows:
    with np.load(subject.usual.batches) as stored:
        return Rows(*(stored[f"{name}/1"] for name in Rows._fields))


def _training_on(subject: Subject, rows: Rows, label: str) -> Setup:
    """For one step."""
    path, buffer = subject.inputs / f"batches.{subject.name}.{label}.npz", io.BytesIO()
    np.savez(buffer, allow_pickle=False, **{f"{name}/1": array for name, array in rows._asdict().items()})
    write_atomic(path, buffer.getvalue())
    microbatches, size = rows.lengths.shape
    setup = subject.usual.training(steps=1, microbatches=microbatches, micro_batch_size=size)
    return dataclasses.replace(setup, batches=path)


def _other_tokens(rows: Rows, changed: np.ndarray) -> Rows:
    """Each changed token becomes the next larger one that the batch has, so that it is sure to be in the vocabulary."""
    real = np.arange(rows.input_ids.shape[-1]) < rows.lengths[..., None]
    used = np.unique(rows.input_ids[real])
    used = used if len(used) > 1 else np.arange(min(DEFAULT_VOCABULARY, used[0] + 2))
    others = used[np.searchsorted(used, rows.input_ids, side="right") % len(used)]
    return rows._replace(input_ids=np.where(changed & real, others, rows.input_ids))


def later_tokens(subject: Subject) -> Variation:
    """In one row of each microbatch, so that a leak between rows is not taken for this one."""
    rows = _rows(subject)
    kept = np.zeros_like(rows.lengths)
    kept[:, -1] = (rows.lengths[:, -1] + 1) // 2
    rows = _other_tokens(rows, (kept[..., None] > 0) & (np.arange(rows.labels.shape[-1]) >= kept[..., None]))
    detail, cause = "the second half of a row was changed", "later tokens reach earlier ones"
    varied = _training_on(subject, rows, "later_tokens")
    return Variation(subject.usual, varied, detail, cause, "leak", rows, kept, has_other_tokens=True)


def other_rows(subject: Subject) -> Variation:
    """The first row changes in one microbatch, and the last in the next."""
    rows = _rows(subject)
    microbatches, size = rows.lengths.shape
    if size == 1:
        raise NotApplicableError("a microbatch has only one row")
    changed = np.arange(size) == (np.arange(microbatches) % 2 * (size - 1))[:, None]
    kept, rows = np.where(changed, 0, rows.lengths), _other_tokens(rows, changed[..., None])
    what = "packed document" if subject.usual.recipe.packing else "row"
    detail, cause = f"one {what} of each microbatch was changed", f"the tokens of one {what} reach another"
    varied = _training_on(subject, rows, "other_rows")
    return Variation(subject.usual, varied, detail, cause, "leak", rows, kept, has_other_tokens=True)


def padding(subject: Subject) -> Variation:
    rows, multiple = _rows(subject), subject.usual.recipe.pad_multiple or 1
    width = rows.labels.shape[-1]
    before = max(subject.plain.info.get("padded_length", 0), width)
    after = math.ceil((before + _MORE_PADDING) / multiple) * multiple
    more = ((0, 0), (0, 0), (0, after - width))
    rows = Rows(np.pad(rows.input_ids, more), np.pad(rows.labels, more, constant_values=IGNORED_LABEL), rows.lengths)
    detail, cause = f"rows padded to {after} tokens against {before}", "padding changes its result"
    varied = _training_on(subject, rows, "padding")
    return Variation(subject.usual, varied, detail, cause, "padding", rows, rows.lengths)


def microbatches(subject: Subject) -> Variation:
    """The auxiliary loss is defined on a microbatch, so it is left out of both runs.

    The first row is trained on its prompt too. Otherwise a loss on shifted labels, such as MTP's, would count as many
    tokens as the main loss in every microbatch, and a mix-up of the two counts could not show.
    """
    rows = _rows(subject)
    number, size = rows.lengths.shape
    shape = (number * size, 1) if size > 1 else (ranks := subject.usual.parallel.dp, number // ranks)
    if shape == (number, size):
        raise NotApplicableError("each rank has only one row a step")
    rows.labels[0, 0, : rows.lengths[0, 0] - 1] = rows.input_ids[0, 0, 1 : rows.lengths[0, 0]]
    split = Rows(*(array.reshape(*shape, *array.shape[2:]) for array in rows))
    plain, varied = (
        _training_on(subject, each, label).training(aux_loss_weight=0.0)
        for each, label in ((rows, "whole"), (split, "split"))
    )
    detail = f"microbatches of {count(shape[1], 'row')} against {size}"
    cause = "the gradient depends on how the batch is split into microbatches"
    return Variation(plain, varied, detail, cause, "averaging", split)


def _can_run(subject: Subject, setup: Setup) -> bool:
    planned = dataclasses.replace(subject.plan, recipe=setup.recipe, parallel=setup.parallel)
    unfit = planned.model and any(layout_problems(planned.parallel, planned.model, planned.recipe))
    return not (unfit or problems_of(planned, subject.runner.plan.loaded))


def layout(subject: Subject) -> Variation:
    """The case's layout against one process. If that is one process, against the first layout of two that can run."""
    usual, backend = subject.usual, BACKENDS.get(subject.plan.backend)
    if not backend:
        raise NotApplicableError(_A_COMMAND)
    own = usual.parallel.world_size > 1
    for parallel in [usual.parallel] if own else [Parallel(tp=2, sp=True), Parallel(dp=2)]:
        multiple = math.lcm(usual.recipe.pad_multiple or 1, pad_multiple(parallel))
        varied = dataclasses.replace(usual.training(pad_multiple=multiple), parallel=parallel)
        plain = dataclasses.replace(varied, parallel=Parallel())
        if not backend.unsupported(parallel) and _can_run(subject, varied) and _can_run(subject, plain):
            words = layout_words(dataclasses.asdict(parallel))
            return Variation(plain, varied, f"{words} against one process", f"{words} changes its result", "layout")
    raise NotApplicableError(f"{backend.workflow or subject.plan.backend} has no other layout for this case")


def _switch(subject: Subject, key: str, off: object, on: object) -> tuple[Setup, Setup]:
    backend = BACKENDS.get(subject.plan.backend)
    plain, varied = (subject.usual.training(**{key: value}) for value in (off, on))
    if not backend:
        raise NotApplicableError(_A_COMMAND)
    if not (key in backend.features and _can_run(subject, varied)):
        raise NotApplicableError(f"{backend.workflow or subject.plan.backend} cannot run this case with train.{key}")
    return plain, varied


def recompute(subject: Subject) -> Variation:
    backend = BACKENDS.get(subject.plan.backend)
    if backend and backend.workflow:
        plain = dataclasses.replace(subject.usual, removed=tuple(_RECOMPUTE))
        varied = dataclasses.replace(subject.usual, keys=tuple(_RECOMPUTE.items()))
    else:
        plain, varied = _switch(subject, "recompute", False, True)
    detail, cause = "whole layers recomputed against none", "recompute changes its result"
    return Variation(plain, varied, detail, cause, "recompute", sign="recomputed")


def resume(subject: Subject) -> Variation:
    runs = _switch(subject, "resume_after", None, 1)
    detail, cause = "resumed after step 1 against unbroken", "resuming changes its result"
    return Variation(*runs, detail, cause, "resume", sign="resumed_at")


# A leak also shows as a dependence on padding or on the microbatch, so the checks that name it come first.
VARIATIONS: dict[str, Callable[[Subject], Variation]] = {
    each.__name__: each for each in (later_tokens, other_rows, padding, microbatches, layout, recompute, resume)
}
