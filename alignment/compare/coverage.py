"""What a comparison did not test, which a pass must say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from alignment.compare.parameters import frozen_modules, lacked_modules, with_role
from alignment.compare.scalar_drift import drift_gaps
from alignment.compare.sketches import typical_size
from alignment.compare.step_size import MOST_HIDDEN, hides_decay, is_too_small, updates_of
from alignment.compare.updates import has_float32_scalars, learning_rate, setting_of, start_of
from alignment.dump.keys import PARAMETER_KINDS, PHASES, SUMMARY_KINDS
from alignment.dump.model import Dump, Tensor, slabs
from alignment.result import RoutineNote, Row, Side
from alignment.spec.backends import BACKENDS

_STEPS_FOR_ADAM = 3
_PHASE_WORDS = {"forward": "activation", "backward": "gradient", "update": "updated weight"}


def stand_ins(sides: Mapping[str, Side]) -> Iterator[str]:
    """Where a side ran this project's own code in place of a library's."""
    for name, side in sides.items():
        own = BACKENDS[side.backend].own_code if side.backend in BACKENDS else ()
        if own := tuple(part for part in own if (part, side.info.get("optimizer")) != ("optimizer", "paddle")):
            parts = " and ".join(own)
            yield f"{name} ran align's own reference {parts}, so no shipped Paddle {' or '.join(own)} was tested"


def training_gaps(dump: Dump) -> Iterator[str]:
    """What the training that a dump records did not exercise."""
    kinds = {key.kind for key in dump.tensors}
    if kinds <= set(SUMMARY_KINDS) or dump.format == "anchor log":
        yield "only losses and other numbers were compared, no tensor; Adam hides a wrong gradient scale from them"
        return
    if dump.format != "dump":
        yield "these arrays are not a record of a training step, so only their own values were tested"
        return
    phases = {key.phase for key in dump.tensors if key.kind not in SUMMARY_KINDS}
    if absent := [_PHASE_WORDS[phase] for phase in PHASES[1:] if phase not in phases]:
        yield f"no {' or '.join(absent)} was captured"
    if len({key.micro for key in dump.tensors} - {None}) == 1:
        yield "one microbatch a step: gradient accumulation did not run"
    yield from _optimizer_gaps(dump)
    yield from _choice_gaps(dump)
    yield from _gradient_gaps(dump)


def parameter_gaps(a: Dump, b: Dump) -> Iterator[str]:
    if frozen := [name for name in with_role(a, "frozen") if b.parameters.get(name, {}).get("role") == "frozen"]:
        counted = f"{len(frozen):,} parameters are" if len(frozen) > 1 else "1 parameter is"
        yield f"{counted} frozen on both sides, so no gradient or update was tested for {_some(frozen)}"
    captured = {key.name for dump in (a, b) for key in dump.tensors if key.kind in PARAMETER_KINDS}
    unequal = (
        name for x, y in ((a, b), (b, a)) if y.parameters for name in (*lacked_modules(x, y), *frozen_modules(x, y))
    )
    if left_out := [name for name in unequal if name not in captured]:
        yield f"one side lacks or freezes {_some(left_out)}, which was left out of the comparison"


def row_gaps(rows: Sequence[Row]) -> Iterator[str]:
    """Tensors that passed by a weaker rule than the usual one."""
    if zero := [row.key.name for row in rows if row.rule == "zero"]:
        yield f"the gradient is zero except for rounding, so its value was not tested: {_some(zero)}"
    if masked := [row.key.name for row in rows if row.rule == "mask"]:
        yield f"-inf at the same places on both sides was treated as a mask: {_some(masked)}"
    yield from drift_gaps(rows)


def scalar_notes(dumps: Mapping[str, Dump]) -> Iterator[str]:
    for name, dump in dumps.items():
        if has_float32_scalars(dump) and dump.info.get("precision") == "lifted":
            yield RoutineNote(
                f"{name}'s optimizer holds its scalars in float32 even when lifted, which counts as rounding"
            )


def _some(names: Iterable[str]) -> str:
    first, *others = dict.fromkeys(names)
    return first + (f" and {len(others):,} more" if others else "")


def _optimizer_gaps(dump: Dump) -> Iterator[str]:
    if not (updates := updates_of(dump)):
        return
    if all(learning_rate(dump, step) == 0 for step in dump.steps):
        yield "the learning rate was 0 throughout, so no weight changed"
        return
    if dump.steps[-1] < _STEPS_FOR_ADAM:
        yield f"with fewer than {_STEPS_FOR_ADAM} steps, a fault in Adam's moments may not show"
    if small := [each for each in updates if learning_rate(dump, each.key.step) != 0 and is_too_small(dump, each)]:
        steps = [str(step) for step in sorted({each.key.step for each in small})]
        when = f"step {steps[0]}" if len(steps) == 1 else f"steps {', '.join(steps[:8])}{', ...' * (len(steps) > 8)}"
        yield (
            f"the update is too small to judge in {when}, for {_some(each.key.name for each in small)}: rounding the "
            f"{small[0].dtype} weight can hide {MOST_HIDDEN:.0%} of it or more. Use a higher learning rate"
        )
    if unknown := [each.key.name for each in updates if each.is_measurable and not start_of(dump, each.key)]:
        yield f"the weight before the step was not captured, so the update was judged on the weight: {_some(unknown)}"
    if (decay := setting_of(dump, "weight_decay")) == 0:
        yield "weight decay was off"
    elif decay and hides_decay(dump, decay):
        yield "weight decay is too small to judge: it changes a weight by less than rounding does"


def _choice_gaps(dump: Dump) -> Iterator[str]:
    """A top-k over positions that keeps them all, and entries of any other top-k that were never chosen."""
    narrowed: dict[str, bool] = {}
    unchosen: dict[str, set[int]] = {}
    for key, choice in dump.tensors.items():
        scores = dump.tensors.get(key._replace(kind="scores")) if key.kind == "choice" else None
        if scores is None or not (choice.has_values and choice.shape and scores.shape):
            continue
        if len(scores.shape) - 1 in scores.sequence_axes:
            narrowed[key.name] = narrowed.get(key.name, False) or choice.shape[-1] < scores.shape[-1]
        else:
            left = unchosen.setdefault(key.name, set(range(scores.shape[-1])))
            left -= set(np.unique(choice.read()).tolist())
    if dense := [name for name, sparse in narrowed.items() if not sparse]:
        yield f"top-k covers the whole sequence, so attention was not sparse: {_some(dense)}"
    if idle := [f"expert {number} of {name}" for name, left in unchosen.items() for number in sorted(left)]:
        yield f"no token went to {_some(idle)}"


def _is_zero(tensor: Tensor) -> bool:
    if tensor.is_sketched:
        return not typical_size(tensor)
    return not any(tensor.read(slab).any() for slab in slabs(tensor.shape, 1 << 16))


def _gradient_gaps(dump: Dump) -> Iterator[str]:
    idle: dict[str, bool] = {}
    for key, tensor in dump.tensors.items():
        if key.kind == "grad" and tensor.is_measurable:
            idle[key.name] = idle.get(key.name, True) and _is_zero(tensor)
    if names := [name for name, zero in idle.items() if zero]:
        yield f"no gradient reached {_some(names)}"
    factors = [each for key, each in dump.tensors.items() if key.name == "optimizer.clip_factor" and each.has_values]
    if factors and all((factor.read() >= 1).all() for factor in factors):
        yield "gradient clipping never acted"
    elif not factors and not dump.parameters and "updated" in {key.kind for key in dump.tensors}:
        yield "no clip factor was recorded, and Adam hides most of what clipping does"
