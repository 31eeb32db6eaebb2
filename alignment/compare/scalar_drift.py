"""An optimizer with float32 scalars sets two lifted runs a little apart at each step, and later steps inherit that.

The first step keeps 1e-10. `align run` isolates later captured steps at 1e-10, and the free runs must stay within 1e-5.
Steps that were not captured, and all later steps in `align diff`, get a wider limit: 100 times the largest relative
distance between the sides' weights before the step, and at most 1e-5. After steps that were not captured the moments
differ too, so an isolated update must be within 1e-5 of the step.

The learning rate and the microbatches' shares keep 1e-10, and the clip factor may differ only as far as the gradient
norm does. No other optimizer gets a wider limit, and the comparison with a baseline never does.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from alignment.compare.judge import judge
from alignment.compare.limits import LIFTED_LIMIT, shared_precision
from alignment.compare.measure import measure
from alignment.compare.shares import is_share, value_of
from alignment.compare.sketches import typical_size
from alignment.compare.updates import has_float32_scalars, learning_rate
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.result import Row

# Activations and gradients are about ten times as far apart as the weights that they come from.
_GAIN = 100.0
# No limit grows beyond this, which is less than a whole run in float32 is allowed.
CEILING = 1e-5
_WIDENED = "the weights had drifted apart through the optimizer's float32 scalars"


def may_drift(reference: Dump, other: Dump) -> bool:
    return shared_precision(reference, other) == "lifted" and any(map(has_float32_scalars, (reference, other)))


def is_inherited(row: Row) -> bool:
    """Whether the row fails in a way that slightly different weights could explain."""
    return row.status in ("diverged", "undecided") and not row.problem and row.key.step > 1


class ScalarDrift:
    """Limits for two free runs, from how far apart their weights are measured to be before each step."""

    def __init__(self, reference: Dump, other: Dump, rows: Sequence[Row]) -> None:
        """`rows` were judged at the lifted limit."""
        self._dumps, self._rows = (reference, other), rows
        wandering = {row.key.name for row in rows if row.rule == "zero"}
        apart: dict[int, float] = {}
        for key, tensor in reference.tensors.items():
            if key.kind == "updated" and key.name not in wandering and key in other.tensors:
                apart[key.step] = max(apart.get(key.step, 0.0), _distance(tensor, other.tensors[key]))
        self._limits: dict[int, float] = {}
        measured = measured_rates = rates = 0.0
        unbroken = True
        for step in range(1, reference.steps[-1] + 1):
            # Beyond the first captured steps, the drift is taken to grow with the sum of the learning rates.
            drift = measured * rates / measured_rates if measured_rates else measured
            self._limits[step] = min(max(LIFTED_LIMIT, _GAIN * drift), CEILING)
            rates += learning_rate(reference, step) or 0.0
            if unbroken := unbroken and step in apart:
                measured, measured_rates = max(measured, apart[step]), rates

    def limit(self, key: Key) -> float:
        """What does not depend on the weights keeps the lifted limit, and a clip factor follows its norm."""
        if key.kind == "batch" or key.name == "optimizer.lr" or is_share(key):
            return LIFTED_LIMIT
        limit = self._limits.get(key.step, LIFTED_LIMIT)
        if key.name == "optimizer.clip_factor":
            ours, theirs = (value_of(d.tensors.get(key._replace(name="optimizer.grad_norm"))) for d in self._dumps)
            if ours and theirs:
                return min(limit, LIFTED_LIMIT + 2 * abs(theirs / ours - 1))
        return limit

    def rows(self, isolated: Collection[int] = ()) -> list[Row]:
        """Judge the rows again, allowing for what they inherit.

        `isolated` steps need only stay under the largest limit.
        """

        def limit(a: Tensor, _: Tensor) -> float:
            return CEILING if a.key.step in isolated else self.limit(a.key)

        wide = {row.key: row for row in judge(*self._dumps, limit)}
        return [_marked(wide[row.key]) if is_inherited(row) else row for row in self._rows]


def _marked(row: Row) -> Row:
    return row._replace(detail=_WIDENED) if row.status == "rounding" and not row.rule else row


def _distance(a: Tensor, b: Tensor) -> float:
    if a.shape != b.shape or not (a.is_measurable and b.is_measurable):
        return 0.0
    if a.is_sketched or b.is_sketched:
        error = typical_size(a, b) / size if (size := typical_size(a)) else 0.0
    else:
        error = max((found := measure(a, b)).rel_l2, found.rel_max)
    return error if error <= CEILING else 0.0  # anything larger is not this drift, and widens nothing


def judge_allowing_drift(reference: Dump, other: Dump) -> list[Row]:
    """For two runs that cannot be run again in isolation."""
    rows = judge(reference, other)
    if may_drift(reference, other) and not other.info.get("isolated") and any(map(is_inherited, rows)):
        return ScalarDrift(reference, other, rows).rows()
    return rows


def drift_gaps(rows: Sequence[Row]) -> Iterator[str]:
    if widened := [row for row in rows if row.detail == _WIDENED]:
        yield (
            f"from step {widened[0].key.step} on, {len(widened):,} tensors got limits of up to "
            f"{max(row.limit for row in widened):.1e} in place of {LIFTED_LIMIT:g}, since {_WIDENED}"
        )
