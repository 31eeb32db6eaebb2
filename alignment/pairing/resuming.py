"""Lining up the steps of a resumed run with those of a run that began earlier."""

from __future__ import annotations

from dataclasses import replace

from alignment.dump.keys import STATE_KINDS, Key
from alignment.dump.model import Dump, LeftOut, Tensor
from alignment.errors import AlignError
from alignment.pairing.moved import Mover
from alignment.pairing.one_sided import side_name, spoilt
from alignment.pairing.renaming import noted
from alignment.pairing.sites import PLAIN


def line_up(a: Dump, b: Dump) -> tuple[Dump, Dump]:
    """Steps then count from the first step of the run that began earlier."""
    if gap := _steps_before(b) - _steps_before(a):
        early, late = (a, b) if gap > 0 else (b, a)
        pair = _from_step(early, late, abs(gap) + 1), _shifted(late, early, abs(gap))
        a, b = pair if gap > 0 else (pair[1], pair[0])
    return _with_shared_state(a, b), _with_shared_state(b, a)


def _with_shared_state(dump: Dump, other: Dump) -> Dump:
    """Without the optimizer's state at the steps where there is nothing to hold it against."""
    ours, theirs = ({key.step for key in each.tensors if key.kind in STATE_KINDS} for each in (dump, other))
    if not (alone := ours - theirs - {key.step for key in dump.saved}):
        return dump
    aside = {
        key: tensor
        for key, tensor in dump.tensors.items()
        if key.step in alone and key not in other.tensors
        if key.kind in STATE_KINDS
        or (key.kind == "weight" and Key(key.step - 1, None, "updated", key.name) in dump.tensors)
    }
    side, step = side_name(dump, other), min(alone)
    advice = f"to compare it, capture {side_name(other, dump)} with --optimizer-state {step}"
    left_out = [
        LeftOut(f"the optimizer's state of {side} at step {step}; {advice}", False),
        *spoilt(aside.values(), side),
    ]
    kept = {key: tensor for key, tensor in dump.tensors.items() if key not in aside}
    return replace(dump, tensors=kept, left_out=[*dump.left_out, *left_out])


def _steps_before(dump: Dump) -> int:
    count = dump.info.get("resumed_after", 0)
    if type(count) is not int or count < 0:
        raise AlignError(f"{dump.path}: info.resumed_after must be a count of steps, found {count!r:.80}")
    return count


def _shifted(late: Dump, early: Dump, gap: int) -> Dump:
    keys = {key: key._replace(step=key.step + gap) for key in late.tensors}
    tensors = {keys[key]: replace(tensor, key=keys[key]) for key, tensor in late.tensors.items()}
    note = (
        f"{side_name(late, early)} was resumed after step {_steps_before(late)}, so its first step was compared with "
        f"step {gap + 1} of {side_name(early, late)}"
    )
    info = late.info | {"resumed_after": _steps_before(early), "resumed_at": gap + 1}
    return noted(replace(late, tensors=tensors, info=info), note)


def _from_step(early: Dump, late: Dump, first: int) -> Dump:
    side, resumed = side_name(early, late), side_name(late, early)
    kept = {key: tensor for key, tensor in early.tensors.items() if key.step >= first}
    if not kept:
        after = _steps_before(late)
        raise AlignError(f"{early.path}: has no step in common with {late.path}, which was resumed after step {after}")
    steps = "step 1" if first == 2 else f"steps 1 to {first - 1}"
    left_out = [
        LeftOut(f"{steps} of {side}, from before {resumed} was resumed", False),
        *spoilt((tensor for key, tensor in early.tensors.items() if key.step < first), side),
    ]
    return replace(early, tensors=_weights_at(early, first) | kept, left_out=[*early.left_out, *left_out])


def _weights_at(dump: Dump, step: int) -> dict[Key, Tensor]:
    """The weights that a step finds are the last step's, rounded where those were master copies."""
    dtypes = {key.name: tensor.dtype for key, tensor in dump.tensors.items() if key.kind == "weight"}
    mover, weights = Mover(), {}
    for key, tensor in dump.tensors.items():
        if key.kind == "updated" and key.step == step - 1:
            start = Key(step, None, "weight", key.name)
            if weight := mover.tensor(start, [(tensor, PLAIN)], dtypes.get(key.name)):
                weights[start] = weight
    return weights
