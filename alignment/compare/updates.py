"""An update is judged by the change in the weight, against the rounding that this change can have.

A step moves a weight by a thousandth or less, so a limit on the weight itself would pass almost any optimizer.

Two things are taken off the difference between the sides' changes, element by element: five roundings of the weight,
and four times the gradients' relative difference so far, which may be at most three whole steps. What is left must be
within the limit as a share of the change. The limit is that of the gradients' dtype, and in an isolated run that of the
master copy.

The second allowance needs the gradients of every step so far, and reads eight at most. Without them the change must be
within the square root of the limit, in L2 only, and the weight itself within the limit. With float32 scalars in the
optimizer, the limit grows by two roundings over `1 - beta`. update_drift.py also tests the median difference, which
needs no history.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from alignment.compare.cancellation import model_dtypes
from alignment.compare.limits import LIMITS, Limit
from alignment.compare.measure import SLAB_ELEMENTS
from alignment.compare.sketched_updates import gradient_error, judge_change
from alignment.compare.update_drift import SAMPLE, SharedDrift, shared_drift
from alignment.compare.values import TensorPair
from alignment.dump.dtypes import is_float, roundoff
from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.model import Dump, Shape, Slab, Tensor, slabs
from alignment.result import Row

Apart = Callable[[Slab], np.ndarray]  # the relative difference between the sides' gradients, by element

# Each side rounds the weight after the decay and after the step, and rounds the decay's factor by half as much.
_WEIGHT_ROUNDINGS = 5
# Adam divides each gradient by its own size, so a relative difference in the gradient becomes one in the step: up to
# once through each moment. Twice that is allowed, and never more than steps in opposite directions can give.
_GAIN, MOST_STEPS_APART = 4.0, 3.0
_HISTORY = 8  # steps of gradients that are read


def weight_rounding(dtype: str) -> float:
    """How far rounding alone can set two sides' stored weights apart in one step, as a share of the weight."""
    return min(_WEIGHT_ROUNDINGS * roundoff(dtype), LIMITS[dtype])


def start_of(dump: Dump, key: Key) -> Tensor | None:
    """The parameter as the step of `key` found it, where that was captured."""
    earlier = (Key(key.step - 1, None, "updated", key.name), Key(key.step, None, "weight", key.name))
    start = next((dump.tensors[each] for each in earlier if each in dump.tensors), None)
    return start if start and start.is_measurable and start.shape == dump.tensors[key].shape else None


def stored_dtype(start: Tensor, end: Tensor) -> str:
    """The dtype that limits what is known of a change. After step 1 a weight is a rounded copy of its master."""
    return end.dtype if end.key.step == 1 else max(start.dtype, end.dtype, key=roundoff)


def learning_rate(dump: Dump, step: int) -> float | None:
    recorded = dump.tensors.get(Key(step, None, "optimizer", "optimizer.lr"))
    return float(recorded.read().item()) if recorded and recorded.size == 1 and recorded.has_values else None


def setting_of(dump: Dump, name: str) -> float | None:
    value = dump.settings.get("optimizer", {}).get(name)
    return float(value) if isinstance(value, int | float) else None


def scalar_rounding(dump: Dump) -> float:
    """What float32 scalars do to a step. Adam divides by 1 - beta, which magnifies the rounding of a beta near 1."""
    betas = [beta for name in ("adam_beta1", "adam_beta2") if (beta := setting_of(dump, name)) and 0 < beta < 1]
    return 2 * roundoff("float32") / (1 - max(betas, default=0.9))


def has_float32_scalars(dump: Dump) -> bool:
    """Whether the optimizer rounds its rate, betas and decay to float32 even in a lifted run."""
    return dump.settings.get("optimizer", {}).get("scalar_dtype") == "float32"


def as_held_by(part: Tensor, dump: Dump) -> Dump:
    """A dump of one rank's piece of an updated parameter, with what that rank had of it in the steps so far."""
    rank, name, tensors = part.pieces[0].rank, part.key.name, {}
    for step in range(1, part.key.step + 1):
        for whole in filter(None, (dump.tensors.get(Key(step, None, kind, name)) for kind in PARAMETER_KINDS)):
            for piece in (*whole.pieces, *(copy for _, copy in whole.copies)):
                if (piece.rank, piece.shape) == (rank, part.shape):
                    tensors[whole.key] = whole.part(piece)
        if rate := dump.tensors.get(Key(step, None, "optimizer", "optimizer.lr")):
            tensors[rate.key] = rate
    return replace(dump, tensors=tensors | {part.key: part})


@dataclass
class _Excess:
    """What rounding does not explain of the difference between two changes."""

    norm: float = 0.0
    peak: float = 0.0
    worst: Shape | None = None
    change_norm: float = 0.0
    change_peak: float = 0.0
    weight_peak: float = 0.0


class Updates:
    def __init__(self, reference: Dump, other: Dump, limit: Limit, zero: Container[Key] = ()) -> None:
        """`zero` are the gradients that are zero but for rounding."""
        self._dumps, self._limit, self._zero = (reference, other), limit, zero
        # Isolation hands both sides the same weights and the same gradients.
        self._isolated = any(dump.info.get("isolated") for dump in self._dumps)
        self._dtypes = model_dtypes(reference)

    def judge(self, row: Row) -> Row:
        """`row` judged the weights themselves. It stands where the change is not known."""
        key, (reference, other) = row.key, self._dumps
        ends = reference.tensors[key], other.tensors[key]
        if not (row.limit and row.error) or row.problem or math.isinf(row.below) or ends[0].shape != ends[1].shape:
            return row
        first, second = start_of(reference, key), start_of(reference if self._isolated else other, key)
        if not (first and second and all(is_float(each.dtype) for each in (first, second, *ends))):
            return row
        history = [] if self._isolated else self._history(key)
        limit = self._limit(*ends)
        coarse = history[0][0].dtype if history else self._dtypes.get(key.name, first.dtype)
        if not self._isolated and is_float(coarse):
            # The gradients' rounding reaches every element of the step through the clip factor.
            limit = max(limit, self._limit(*[Tensor(key, coarse, (), [])] * 2))
        if ends[0].dtype != "float64" or any(map(has_float32_scalars, self._dumps)):
            limit += min(map(scalar_rounding, self._dumps))
        all_gradients = self._isolated or len(history) == key.step
        stored = max(weight_rounding(stored_dtype(*each)) for each in zip((first, second), ends, strict=True))
        rate = min(learning_rate(dump, key.step) or 0.0 for dump in self._dumps)
        if any(each.is_sketched for each in itertools.chain((first, second), ends, *history)):
            noise = gradient_error(history, limit, complete=all_gradients)
            return judge_change(row, (first, second), ends, limit, stored, noise, rate)
        # Where the moments hold noise that was not captured, any element may step either way.
        only_noise = not all_gradients and key._replace(kind="grad") in self._zero

        def apart(slab: Slab) -> np.ndarray:
            return np.ones(1) if only_noise else _relative_difference(history, slab)

        excess = self._excess((first, second), ends, apart, stored, rate)
        if excess is None:
            return row
        rel_l2, rel_max = (
            over / scale if scale else math.inf if over else 0.0
            for over, scale in ((excess.norm, excess.change_norm), (excess.peak, excess.change_peak))
        )
        fine = not all_gradients or max(rel_l2, rel_max) <= limit
        if fine and (drift := _drift((first, second), ends, apart, stored, limit)):
            return Row(key, "diverged", drift.error, drift.error, drift.limit, excess.worst, rule="change")
        if not all_gradients:
            # Gradients that were not captured may have turned single elements around, but only a few.
            if row.status == "diverged" and excess.peak > row.limit * excess.weight_peak:
                return row
            limit, rel_max = math.sqrt(limit), 0.0
        within = max(rel_l2, rel_max) <= limit
        return Row(key, "rounding" if within else "diverged", rel_l2, rel_max, limit, excess.worst, rule="change")

    def _history(self, key: Key) -> list[TensorPair]:
        """Both sides' gradients in this step and in the unbroken run of steps before it."""
        history, shape = [], self._dumps[0].tensors[key].shape
        for step in range(key.step, max(0, key.step - _HISTORY), -1):
            a, b = (dump.tensors.get(Key(step, None, "grad", key.name)) for dump in self._dumps)
            if not (a and b and a.is_measurable and b.is_measurable and a.shape == b.shape == shape):
                break
            history.append((a, b))
        return history

    def _excess(self, starts: TensorPair, ends: TensorPair, apart: Apart, stored: float, rate: float) -> _Excess | None:
        """None where a weight was not finite before the step."""
        total = _Excess()
        for slab in slabs(ends[0].shape, SLAB_ELEMENTS):
            before, their_before, after, their_after = (_read(each, slab) for each in (*starts, *ends))
            ours, theirs = after - before, their_after - their_before
            peaks = [float(np.abs(change).max()) for change in (ours, theirs)]
            if not math.isfinite(sum(peaks)):
                return None
            size = np.maximum(np.abs(before), np.abs(after))
            over = np.maximum(np.abs(theirs - ours) - stored * size, 0.0)
            change = max(_norm(ours), _norm(theirs))
            if over.any():
                # The smaller step sets the size, so that a wrong one cannot widen its own allowance.
                steps = np.minimum(_GAIN * apart(slab), MOST_STEPS_APART)
                over = np.maximum(over - max(rate, min(peaks)) * steps, 0.0)
            if over.max() > total.peak:
                place = np.unravel_index(over.argmax(), tuple(axis.stop - axis.start for axis in slab))
                total.peak = float(over.max())
                total.worst = tuple(axis.start + int(i) for axis, i in zip(slab, place, strict=True))
            total.norm, total.change_norm = math.hypot(total.norm, _norm(over)), math.hypot(total.change_norm, change)
            total.change_peak = max(total.change_peak, *peaks)
            total.weight_peak = max(total.weight_peak, float(size.max()))
        return total


def _drift(starts: TensorPair, ends: TensorPair, apart: Apart, stored: float, limit: float) -> SharedDrift | None:
    slab = next(slabs(ends[0].shape, SAMPLE))
    before, their_before, after, their_after = (_read(each, slab) for each in (*starts, *ends))
    ours, theirs = after - before, their_after - their_before
    return shared_drift(before, ours, theirs - ours, apart(slab), stored, limit)


def _read(tensor: Tensor, slab: Slab) -> np.ndarray:
    return tensor.read(slab).astype(np.float64, copy=False).reshape(-1)


def _norm(values: np.ndarray) -> float:
    peak = float(np.abs(values).max())
    return peak * math.sqrt(float(np.square(values / peak).sum())) if peak else 0.0


def _relative_difference(history: Sequence[TensorPair], slab: Slab) -> np.ndarray:
    """For each element, how far the sides' gradients so far are apart, as a share of their size."""
    gap = size = np.zeros(1)
    with np.errstate(all="ignore"):
        for a, b in history:
            ours, theirs = _read(a, slab), _read(b, slab)
            gap, size = np.hypot(gap, theirs - ours), np.hypot(size, np.maximum(np.abs(ours), np.abs(theirs)))
        return np.nan_to_num(gap / size, nan=0.0, posinf=0.0)
