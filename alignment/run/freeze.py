"""Writing baselines. Nothing else does."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from alignment.baseline.drift import lines_of, measure_drift
from alignment.baseline.file import Baseline
from alignment.baseline.store import Store
from alignment.case.identity import identity
from alignment.compare.updates import has_float32_scalars
from alignment.errors import AlignError
from alignment.run.case_run import Outcome


def freeze(outcome: Outcome, *, native: bool = False, tensors: bool = False) -> Iterator[Path]:
    """Freeze a run that passed, and yield each path as it is written."""
    result, plan = outcome.result, outcome.plan
    if plan is None or not result.passed:
        raise AlignError(f"{result.case}: only a run that passes can be frozen")
    state: dict[str, object] = {"state": result.gate_state.state, "blockers": result.gate_state.blockers}
    for name, side in result.sides.items():
        versions = {package: facts["version"] for package, facts in side.info.get("packages", {}).items()}
        state[name] = {"backend": side.backend, "device": side.device, **versions}
    (reference, first), (other, second) = outcome.lifted.items()
    lines = lines_of(first)
    drift = measure_drift(lines, second, plan.sides[other].selection.wants)
    # Sides that drift apart could share lines only with no margin left under the limit.
    alike = not (drift.moved or drift.unknown) and has_float32_scalars(first) == has_float32_scalars(second)
    sides = {reference: lines, other: lines if alike else lines_of(second)}
    store, what, steps = Store.beside(plan.loaded.path), identity(plan), plan.case.train.steps
    baseline = Baseline(what, steps, sides, state)
    for name, dump in outcome.lifted.items() if tensors else ():
        store.keep_tensors(baseline.checksum, name, dump)
        yield store.tensors(baseline.checksum, name)
    baseline.write(store.lifted)
    yield store.lifted
    for name, dump in outcome.own.items() if native else ():
        Baseline(what, steps, {name: lines_of(dump, native=True)}, state).write(store.native(name, dump))
        yield store.native(name, dump)
