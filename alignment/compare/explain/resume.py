"""What happened to the weights, the optimizer's state or the schedule between saving and loading."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from alignment.compare.explain.boxes import WINDOW, read_box
from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.explain.pair import Pair, is_varied, norm, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.resumed import RESUME, change_in_loading, is_loaded
from alignment.compare.shares import value_of
from alignment.dump.dtypes import decode, encode, roundoff
from alignment.dump.keys import MOMENT_KINDS, STEP_COUNT, Key
from alignment.dump.model import Dump, Tensor, slabs
from alignment.result import Row

_NOUNS = {"weight": "values", "master": "master weights"}
_NOUNS |= {kind: f"{kind.replace('_', ' ')}s" for kind in MOMENT_KINDS}
_MOST_TESTED, _MOST_SEARCHED = 16, 4096  # tensors of a kind; and others, for the place that one came from
_CLOSE = 0.01  # of the difference: what may be left by an explanation that rests on the other side's values


def explain_resume(evidence: Evidence) -> Cause:
    rows = [row for row in evidence.rows if row.problem == RESUME]
    dumps = evidence.reference, evidence.other
    sentences, at_fault = [], []
    for name, dump, counterpart in zip(evidence.sides, dumps, dumps[::-1], strict=True):
        own = [row for row in rows if (change_in_loading if dump.saved else is_loaded)(dump, row.key)]
        if not own:
            continue
        clauses = _Load(dump, dump.saved or counterpart.tensors).clauses(own)
        if clauses:
            sentences.append(f"after {name} has loaded its checkpoint, {'; '.join(clauses)}")
            at_fault.append(name)
    if not sentences:
        return Cause("unknown", "unknown; it differs right after a checkpoint was loaded, and may have before saving")
    return Cause("resume", ". Also, ".join(sentences), sides=tuple(at_fault))


class _Load:
    """One side's. `due` is what it had saved or, where that was not captured, what the other side has."""

    def __init__(self, dump: Dump, due: Mapping[Key, Tensor]) -> None:
        self._dump, self._due, self._exact = dump, due, bool(dump.saved)

    def clauses(self, rows: Sequence[Row]) -> list[str]:
        kinds: dict[tuple[str, str], list[str]] = {}  # by which parameters, and what became of them
        counts = []
        for kind in dict.fromkeys(row.key.kind for row in rows):
            keys = sorted(row.key for row in rows if row.key.kind == kind)
            if kind == STEP_COUNT[0]:
                counts += self._count(keys[0])
            elif fate := self._fate_of_all(keys):
                kinds.setdefault((self._which(keys), fate), []).append(_NOUNS[kind])
        if any(row.key.kind == "weight" for row in rows):  # a float32 weight is its own master
            kinds = {
                about: [noun for noun in nouns if noun != _NOUNS["master"]] or nouns for about, nouns in kinds.items()
            }
        return [*(f"the {' and '.join(nouns)} of {which} {fate}" for (which, fate), nouns in kinds.items()), *counts]

    def _count(self, key: Key) -> list[str]:
        found, due = value_of(self._dump.tensors.get(key)), value_of(self._due.get(key))
        return [] if None in (found, due) else [f"Adam's step count is {found:.0f}, and should be {due:.0f}"]

    def _which(self, keys: Sequence[Key]) -> str:
        if len(keys) > 2 and len(keys) == sum(key[:3] == keys[0][:3] for key in self._dump.tensors):
            return f"all {len(keys):,} parameters"
        if len(keys) > 2:
            return f"{keys[0].name} and {len(keys) - 1:,} more"
        return " and ".join(key.name for key in keys)

    def _fate_of_all(self, keys: Sequence[Key]) -> str:
        """Only what holds for every tensor that was tested is said."""
        tested = keys[:: -(-len(keys) // _MOST_TESTED)]
        first, *others = (list(self._fates(key, alone=len(keys) == 1)) for key in tested)
        shared = (fate for fate in first if all(fate in each for each in others))
        return next(shared, "are not those that were saved" if self._exact else "")

    def _fates(self, key: Key, *, alone: bool) -> Iterator[str]:
        loaded, due = self._dump.tensors.get(key), self._due.get(key)
        if not (loaded and due and loaded.size and loaded.shape == due.shape):
            return
        box = next(slabs(loaded.shape, WINDOW))
        found, wanted = read_box(loaded, box), read_box(due, box)
        if found is None or wanted is None or not (gap := norm(found - wanted)) > 0:
            return

        def is_found(values: np.ndarray | None) -> bool:
            return values is not None and norm(values - found) <= (0.0 if self._exact else _CLOSE * gap)

        if not found.any():
            yield "are zero"
            return
        for step, earlier in self._earlier(key):
            if earlier.shape == loaded.shape and is_found(read_box(earlier, box)):
                yield f"are those from after step {step}" if step else "are those that training started from"
        for dtype in ("bfloat16", "float16", "float32"):
            if is_found(decode(encode(wanted, dtype), dtype)):
                yield f"are rounded to {dtype}"
        if is_varied(found):
            alike = (each for each in self._due.values() if each.key.step == key.step and each.shape == loaded.shape)
            row = (*(slice(0, 1) for _ in box[:-1]), *box[-1:])
            for each in itertools.islice(alike, _MOST_SEARCHED):
                start = read_box(each, row) if each.key != key and each.key.phase == "load" else None
                if start is not None and norm(start - found[row]) <= _CLOSE * gap and is_found(read_box(each, box)):
                    yield from self._moved(key, each.key, alone=alone)
            factor = float(slope(found, wanted))
            left = min(_CLOSE * gap, 8 * roundoff(loaded.dtype) * norm(found) if self._exact else gap)
            if norm(found - factor * wanted) <= left and f"{factor:.4g}" != "1":
                yield f"are {factor:.4g} times what they should be"
            if is_found(wanted.T if wanted.T.shape == found.shape else None):
                yield "are transposed"

    def _earlier(self, key: Key) -> Iterator[tuple[int, Tensor]]:
        """The weight after each earlier step that was captured, and as step 0 before the first."""
        tensors = self._dump.tensors
        for step in range(key.step - 1) if key.kind in ("weight", "master") else ():
            if tensor := tensors.get(
                Key(step, None, "updated", key.name) if step else Key(1, None, "weight", key.name)
            ):
                yield step, tensor

    def _moved(self, key: Key, source: Key, *, alone: bool) -> Iterator[str]:
        if source.name == key.name and source.kind in MOMENT_KINDS:
            yield "hold the other moment"
        elif source.kind == key.kind:
            yield f"are those of {source.name}" if alone else "are those of other parameters"


@hypothesis(Group.VALUES, rank=39)
def schedule_position(pair: Pair) -> Cause | None:
    """A schedule that was not restored repeats the side's own rates."""
    if pair.key.name != "optimizer.lr" or pair.a.size != 1:
        return None
    for this, that in pair.suspects:
        if this.dump.info.get("resumed_at") != pair.key.step:
            continue
        rates = [value_of(this.dump.tensors.get(pair.key._replace(step=step))) for step in range(1, pair.key.step)]
        if rates.count(rate := this.values.item()) == 1:
            step = rates.index(rate) + 1
            text = f"after {this.name} has loaded its checkpoint, its schedule is back at step {step}"
            return Cause(
                "resume", f"{text}: {number(rate)}, and {number(that.values.item())} on {that.name}", this.name
            )
    return None
