"""Replaying Adam from the recorded weights and gradients, to see which variant each side's update follows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.decay import which_weights
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import AS_GOOD, GAIN, Pair, View, norm, number, simplest
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.updates import has_float32_scalars, scalar_rounding
from alignment.dump.dtypes import roundoff
from alignment.dump.keys import Key

MAX_STEPS = 8
SAMPLE = 4096


@dataclass(frozen=True)
class Adam:
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_eps: float = 1e-8
    learning_rate_factor: float = 1.0
    clipping: float = 1.0  # a clip factor that was not recorded
    decay: str = "decoupled"
    epsilon: str = "added to the corrected root"
    bias_correction: str = "applied"
    clip_factor: str = "applied"
    moments: str = "kept between steps"


VARIANTS = {
    "decay": ("added to the gradient", "added to the gradient before clipping", "applied after the update"),
    "epsilon": ("under the root", "added before bias correction"),
    "bias_correction": ("omitted", "one step ahead"),
    "clip_factor": ("ignored",),
    "moments": ("reset at each step",),
}
FITTED = (
    ("weight_decay",),
    ("learning_rate_factor",),
    ("adam_eps",),
    ("adam_beta1",),
    ("adam_beta2",),
    ("adam_beta1", "adam_beta2"),
)
ANY_NUMBER = ("learning_rate_factor", "clipping")  # these are computed, and the other fitted numbers are settings


@dataclass(frozen=True)
class Step:
    weight: np.ndarray
    grad: np.ndarray
    clip: float | None
    lr: float


def _history(pair: Pair, view: View, sample: np.ndarray) -> list[Step]:
    """What each step so far started from; empty unless all of it was recorded."""
    steps, name, tensors = [], pair.key.name, view.given.tensors
    for step in range(1, pair.key.step + 1):
        before = tensors.get(Key(step, None, "weight", name)) or tensors.get(Key(step - 1, None, "updated", name))
        weight, grad = read_box(before, pair.box), read_box(tensors.get(Key(step, None, "grad", name)), pair.box)
        clip, lr = (
            read_box(tensors.get(Key(step, None, "optimizer", f"optimizer.{n}"))) for n in ("clip_factor", "lr")
        )
        if weight is None or grad is None or lr is None or not weight.shape == grad.shape == pair.a.shape:
            return []
        steps.append(
            Step(weight.reshape(-1)[sample], grad.reshape(-1)[sample], None if clip is None else clip.sum(), lr.sum())
        )
    return steps


def replay(adam: Adam, history: list[Step]) -> np.ndarray:
    mean = square = np.zeros_like(history[0].grad)
    history = history[-1:] if adam.moments == "reset at each step" else history
    for step in history:
        clip = adam.clipping if step.clip is None else step.clip if adam.clip_factor == "applied" else 1.0
        coupled = {"added to the gradient": 1.0, "added to the gradient before clipping": clip}.get(adam.decay, 0.0)
        grad = clip * step.grad + coupled * adam.weight_decay * step.weight
        mean = adam.adam_beta1 * mean + (1 - adam.adam_beta1) * grad
        square = adam.adam_beta2 * square + (1 - adam.adam_beta2) * grad * grad
    age = {"applied": len(history), "omitted": np.inf, "one step ahead": len(history) + 1}[adam.bias_correction]
    first, second = 1 - np.power(adam.adam_beta1, age), 1 - np.power(adam.adam_beta2, age)
    if adam.epsilon == "under the root":
        root = np.sqrt(square / second + adam.adam_eps)
    else:
        root = np.sqrt(square / second) + adam.adam_eps / (np.sqrt(second) if "before" in adam.epsilon else 1.0)
    lr = history[-1].lr * adam.learning_rate_factor
    move, kept = lr * mean / first / root, 1 - lr * adam.weight_decay
    if adam.decay == "applied after the update":
        return np.asarray((history[-1].weight - move) * kept)
    return np.asarray(history[-1].weight * (kept if adam.decay == "decoupled" else 1.0) - move)


def _fit(adam: Adam, names: tuple[str, ...], history: list[Step], actual: np.ndarray) -> Adam:
    """Gauss-Newton on the named numbers."""
    for _ in range(12):
        values, predicted = np.array([getattr(adam, name) for name in names]), replay(adam, history)
        nudges = np.where(values > 0, -1e-4 * values, 1e-4)
        slopes = [
            (replay(replace(adam, **{n: v + d}), history) - predicted) / d
            for n, v, d in zip(names, values, nudges, strict=True)
        ]
        if not np.isfinite([*slopes, predicted]).all():
            break
        moved = np.maximum(
            values + np.linalg.lstsq(np.transpose(slopes), actual - predicted, rcond=None)[0], values / 10
        )
        moved = np.where(["beta" in name for name in names], np.minimum(moved, 1 - (1 - values) / 10), moved)
        adam = replace(adam, **dict(zip(names, moved.tolist(), strict=True)))
        if np.allclose(moved, values, rtol=1e-14, atol=0):
            break
    return adam


@dataclass(frozen=True)
class Update:
    """One side's step, on a sample of the elements."""

    history: list[Step]
    actual: np.ndarray
    rounding: float  # what is left when the formula is right
    bound: float  # the most that a formula may leave

    def miss(self, adam: Adam) -> float:
        return norm(replay(adam, self.history) - self.actual)


def _update(pair: Pair, view: View, sample: np.ndarray) -> Update | None:
    history, actual = _history(pair, view, sample), view.values.reshape(-1)[sample]
    if not history:
        return None
    rounding, gain = pair.roundoff * norm(actual), pair.gain
    if has_float32_scalars(view.dump) or view.tensor.dtype != "float64":
        rounding, gain = rounding + scalar_rounding(view.dump) * norm(actual - history[-1].weight) / 8, GAIN
    return Update(history, actual, rounding, min(8 * rounding, norm((pair.a - pair.b).reshape(-1)[sample]) / gain))


def _declared(view: View) -> dict[str, float]:
    return {each.name: value for each in fields(Adam) if (value := view.setting("optimizer", each.name)) is not None}


def _candidates(view: View, update: Update) -> Iterator[Adam]:
    """The declared optimizer, then each variant with one change: first the fixed variants, then the fitted ones."""
    settings = _declared(view)
    declared = Adam(**settings)  # type: ignore[arg-type]
    bases = list(dict.fromkeys((declared, replace(declared, weight_decay=0.0))))
    yield from bases
    for base in bases:
        yield from (replace(base, **{name: value}) for name, values in VARIANTS.items() for value in values)  # type: ignore[arg-type]
        yield replace(
            base, adam_beta1=float(np.float32(base.adam_beta1)), adam_beta2=float(np.float32(base.adam_beta2))
        )
    fitted = list(FITTED)
    if update.history[0].clip is None and "adam_eps" in settings:
        # Scaling every gradient does just what another epsilon does, and the epsilon is known.
        fitted[fitted.index(("adam_eps",))] = ("clipping",)
    for base, names in itertools.product(bases, fitted):
        adam = _fit(base, names, update.history, update.actual)
        if update.miss(adam) <= update.bound:
            for name in names:
                adam = _shortened(adam, name, update)
            if all(name in ANY_NUMBER or _is_round(getattr(adam, name)) for name in names):
                yield adam


def _shortened(adam: Adam, name: str, update: Update) -> Adam:
    def change(value: float) -> Adam:
        return replace(adam, **{name: value})  # type: ignore[arg-type]

    most = min(update.bound, AS_GOOD * update.miss(adam) + update.rounding)
    return change(simplest(getattr(adam, name), lambda value: update.miss(change(value)) <= most))


def _is_round(value: float) -> bool:
    """People write settings with a few digits. If a fit needs more digits, the real cause is something else."""
    return math.isclose(float(f"{value:.4g}"), value, rel_tol=2 * roundoff("float32"))


@hypothesis(Group.VALUES, rank=70)
def adam_formula(pair: Pair) -> Cause | None:
    if pair.key.kind != "updated" or pair.key.step > MAX_STEPS or pair.a.size < 4:
        return None
    differing = np.flatnonzero(pair.a != pair.b)
    spread = np.linspace(0, pair.a.size - 1, min(SAMPLE, pair.a.size)).astype(np.intp)
    sample = np.union1d(spread, differing[:: max(1, len(differing) // SAMPLE)])
    found = []
    for view in pair.views:
        update = _update(pair, view, sample)
        adam = update and next((each for each in _candidates(view, update) if update.miss(each) <= update.bound), None)
        if not update or not adam:
            return None
        found.append((adam, update))
    (first, ours), (second, theirs) = found
    if theirs.miss(first) <= theirs.bound or ours.miss(second) <= ours.bound:
        return None  # one formula gives both sides, so it is their inputs that differ
    declared = [_declared(view) for view in pair.views]
    for name in (each.name for each in fields(Adam) if declared[0].get(each.name) == declared[1].get(each.name)):
        # Fitted values differ in their last digits. That is no difference if one of them does for both sides.
        if theirs.miss(other := replace(second, **{name: getattr(first, name)})) <= theirs.bound:
            second = other
        elif ours.miss(other := replace(first, **{name: getattr(second, name)})) <= ours.bound:
            first = other
    return _contrast(pair, first, second) if first != second else None


def _contrast(pair: Pair, first: Adam, second: Adam) -> Cause:
    changes = {each.name: (getattr(first, each.name), getattr(second, each.name)) for each in fields(Adam)}
    changes = {name: (x, y) for name, (x, y) in changes.items() if x != y}
    larger = {
        name: (x, y)
        for name, (x, y) in changes.items()
        if not (isinstance(x, float) and (np.float32(x).item() == y or np.float32(y).item() == x))
    }
    texts = {name: f"{_title(name)}: {pair.each(*map(_show, both))}" for name, both in (larger or changes).items()}
    if "weight_decay" in larger and first.decay == second.decay == "decoupled":
        texts["weight_decay"] += which_weights(pair, second.weight_decay - first.weight_decay)
    kind = next((word for word in ("decay", "clipping") if all(word in name for name in texts)), "optimizer")
    return Cause(kind, "; ".join(texts.values()) + " (rounded to float32)" * (not larger))


def _title(name: str) -> str:
    return {"decay": "weight decay", "clipping": "the factor on the gradient", "epsilon": "Adam's epsilon"}.get(
        name, name.replace("_", " ").replace("adam", "Adam's")
    )


def _show(value: float | str) -> str:
    return value if isinstance(value, str) else number(value)
