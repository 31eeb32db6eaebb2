"""Replaying Adam from the recorded weights and gradients, to see which variant each side's update follows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View, norm, number
from alignment.compare.explain.registry import Group, hypothesis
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


def _candidates(pair: Pair, view: View, history: list[Step], actual: np.ndarray) -> Iterator[Adam]:
    """The declared optimizer, then each single departure from it: the discrete ones before the fitted ones."""
    settings = {
        field.name: value for field in fields(Adam) if (value := view.setting("optimizer", field.name)) is not None
    }
    declared = Adam(**settings)  # type: ignore[arg-type]
    bases = list(dict.fromkeys((declared, replace(declared, weight_decay=0.0))))
    yield from bases
    for base in bases:
        yield from (replace(base, **{name: value}) for name, values in VARIANTS.items() for value in values)  # type: ignore[arg-type]
        yield replace(
            base, adam_beta1=float(np.float32(base.adam_beta1)), adam_beta2=float(np.float32(base.adam_beta2))
        )
    fitted = list(FITTED)
    if history[0].clip is None and "adam_eps" in settings:
        # Scaling every gradient does just what another epsilon does, and the epsilon is known.
        fitted[fitted.index(("adam_eps",))] = ("clipping",)
    for base in bases:
        for names in fitted:
            adam = _fit(base, names, history, actual)
            for name in names if pair.close(replay(adam, history), actual) else ():
                adam = _shortened(pair, adam, name, history, actual)
            yield adam


def _shortened(pair: Pair, adam: Adam, name: str, history: list[Step], actual: np.ndarray) -> Adam:
    def change(value: float) -> Adam:
        return replace(adam, **{name: value})  # type: ignore[arg-type]

    return change(pair.shorten(getattr(adam, name), lambda value: replay(change(value), history), actual))


def _identify(pair: Pair, view: View, sample: np.ndarray) -> Adam | None:
    history, actual = _history(pair, view, sample), view.values.reshape(-1)[sample]
    if not history:
        return None
    # Nothing but the update's own few roundings is left when the formula is right.
    bound = min(8 * pair.roundoff * norm(actual), norm((pair.a - pair.b).reshape(-1)[sample]) / pair.gain)
    return next(
        (adam for adam in _candidates(pair, view, history, actual) if norm(replay(adam, history) - actual) <= bound),
        None,
    )


@hypothesis(Group.VALUES, rank=70)
def adam_formula(pair: Pair) -> Cause | None:
    if pair.key.kind != "updated" or pair.key.step > MAX_STEPS or pair.a.size < 4:
        return None
    differing = np.flatnonzero(pair.a != pair.b)
    spread = np.linspace(0, pair.a.size - 1, min(SAMPLE, pair.a.size)).astype(np.intp)
    sample = np.union1d(spread, differing[:: max(1, len(differing) // SAMPLE)])
    first = _identify(pair, pair.reference, sample)
    second = first and _identify(pair, pair.other, sample)
    if not first or not second or first == second:
        return None
    changes = [(field.name, getattr(first, field.name), getattr(second, field.name)) for field in fields(Adam)]
    changes = [(name, x, y) for name, x, y in changes if x != y]
    kind = next((word for word in ("decay", "clipping") if all(word in name for name, _, _ in changes)), "optimizer")
    text = "; ".join(f"{_title(name)}: {pair.each(_show(x), _show(y))}" for name, x, y in changes)
    single = all(
        isinstance(x, float) and (np.float32(x).item() == y or np.float32(y).item() == x) for _, x, y in changes
    )
    return Cause(kind, f"{text} (rounded to float32)" if single else text)


def _title(name: str) -> str:
    return {"decay": "weight decay", "clipping": "the factor on the gradient", "epsilon": "Adam's epsilon"}.get(
        name, name.replace("_", " ").replace("adam", "Adam's")
    )


def _show(value: float | str) -> str:
    return value if isinstance(value, str) else number(value)
