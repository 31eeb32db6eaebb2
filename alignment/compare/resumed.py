"""The weights and the optimizer's state at the step where a run was resumed.

A side that kept what it held before saving must have the very same bits after loading, whatever the other side has.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from alignment.compare.cancellation import model_dtypes
from alignment.compare.limits import LIMITS, shared_precision
from alignment.compare.updates import has_float32_scalars, scalar_rounding
from alignment.compare.values import Sides, distances, judge_values
from alignment.dump.keys import STATE_KINDS, Key
from alignment.dump.model import Dump, Tensor
from alignment.result import Row

RESUME = "resume"  # the problem of a row
WEIGHTS, OPTIMIZER_STATE = "weights", "optimizer.state"  # the names of its findings
_SCALAR_DRIFT = 1e-5  # what float32 scalars may leave in the gradients of a lifted run


def is_loaded(dump: Dump, key: Key) -> bool:
    """Whether the tensor came from a checkpoint of this run."""
    return key.step == dump.info.get("resumed_at") and key.kind in ("weight", *STATE_KINDS)


def change_in_loading(dump: Dump, key: Key) -> Row | None:
    """How a tensor differs from the one that this side saved; None if it does not, or if that was not kept."""
    saved, loaded = dump.saved.get(key), dump.tensors.get(key)
    if not (saved and loaded) or (saved.digests and saved.digests == loaded.digests):
        return None
    weight = dump.tensors.get(key._replace(kind="weight"))
    if key.kind == "master" and dump.info.get("isolated") and weight and weight.dtype == loaded.dtype:
        return None  # the weight is its own master, and isolation has overwritten it since it was loaded
    if saved.shape != loaded.shape:
        return Row(key, "diverged", math.nan, math.nan)
    row = judge_values(saved, loaded, next(distances([(saved, loaded)])), 0.0, ("saved", "loaded"))
    if row.status == "bitwise" and saved.dtype == loaded.dtype:
        return None
    return Row(key, "diverged", row.rel_l2, row.rel_max, 0.0, row.worst_index)


def judge_resumed(reference: Dump, other: Dump, rows: Mapping[Key, Row], names: Sides) -> Iterator[Row]:
    """New rows, of which a later one replaces an earlier one. `rows` compare the sides."""
    dumps = reference, other
    unequal = [row for key, row in rows.items() if key.kind in STATE_KINDS and row.status == "diverged"]
    excused = {row.key: row for row in _as_far_as_gradients(reference, other, rows, unequal)} if unequal else {}
    yield from excused.values()
    for dump, counterpart, name in zip(dumps, dumps[::-1], names, strict=True):
        if "resumed_at" not in dump.info:
            continue
        is_alone = not any(key.kind in STATE_KINDS for key in counterpart.tensors)
        for key in (key for key in dump.tensors if is_loaded(dump, key)):
            row = excused.get(key) or rows.get(key)
            if changed := change_in_loading(dump, key):
                yield changed._replace(problem=RESUME, detail=f"{name} did not load what it had saved")
            elif key in dump.saved and is_alone and key not in counterpart.tensors:
                yield Row(key, "bitwise", detail=f"compared only with what {name} had saved")
            elif row and row.status == "diverged" and not (key in dump.saved or row.problem or _wanders(key, rows)):
                yield row._replace(problem=RESUME, detail=f"{name} loaded this from a checkpoint")


def _wanders(key: Key, rows: Mapping[Key, Row]) -> bool:
    """Whether the parameter's gradient is zero but for rounding, so that Adam follows noise."""
    grads = (rows.get(Key(step, None, "grad", key.name)) for step in (key.step - 1, key.step))
    return any(grad and grad.rule == "zero" for grad in grads)


def _as_far_as_gradients(reference: Dump, other: Dump, rows: Mapping[Key, Row], unequal: list[Row]) -> Iterator[Row]:
    """A moment inherits the rounding of the gradients, twice where it holds their squares, and of the betas."""
    dumps, dtypes = (reference, other), model_dtypes(reference)
    is_lifted = shared_precision(*dumps) == "lifted"
    scalars = max(map(scalar_rounding, dumps)) + _SCALAR_DRIFT * is_lifted
    scalars *= not is_lifted or any(map(has_float32_scalars, dumps))
    for row in (row for row in unequal if row.limit and not row.problem):
        tensor: Tensor = reference.tensors[row.key]
        limit = 2 * max(row.limit, LIMITS.get(dtypes.get(row.key.name, tensor.dtype), 0.0)) + scalars
        if _wanders(row.key, rows):
            detail = "its gradient is zero but for rounding, so the sides' states were not compared"
            yield Row(row.key, "rounding", rule="zero", detail=detail)
        elif row.error <= limit:
            yield row._replace(status="rounding", limit=limit)
