"""Dumps of three steps of Adam in numpy, which may be saved and loaded after the second."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from alignment.dump import layout
from alignment.dump.joining import prepend
from alignment.dump.keys import MOMENT_KINDS, STEP_COUNT, Key
from alignment.dump.writer import DumpWriter, Label

NAMES = ("a.weight", "b.weight", "c.weight")
SETTINGS = {"optimizer": {"adam_beta1": 0.9, "adam_beta2": 0.95, "adam_eps": 1e-8, "weight_decay": 0.0}}


def drawn(seed):
    return np.random.default_rng(seed).normal(size=(len(NAMES), 6, 6))


def fresh():
    zeros = np.zeros_like(drawn(0))
    return SimpleNamespace(weight=drawn(0), first_moment=zeros, second_moment=zeros, count=0, schedule=0)


class Process:
    def __init__(self, path, state, leave_out=lambda key: False):
        self.writer, self.state, self.leave_out = DumpWriter(path), state, leave_out

    def add(self, step, kind, name, values):
        if not self.leave_out(key := Key(step, None, kind, name)):
            self.writer.add(Label(key, np.asarray(values).dtype.name), np.asarray(values))

    def each(self, step, kind, values):
        for name, each in zip(NAMES, values, strict=True):
            self.add(step, kind, name, each)

    def record_state(self, step):
        for kind in ("weight", *MOMENT_KINDS, "master"):
            self.each(step, kind, getattr(self.state, kind, self.state.weight))
        self.add(step, *STEP_COUNT, self.state.count)

    def train(self, steps, with_state=()):
        state = self.state
        for step in steps:
            if step in with_state:
                self.record_state(step)
            elif step == 1:
                self.each(step, "weight", state.weight)
            state.count, state.schedule = state.count + 1, state.schedule + 1
            self.each(step, "grad", grad := drawn(step + getattr(state, "skipped", 0)))
            self.add(step, "optimizer", "optimizer.lr", rate := 0.1 / state.schedule)
            state.first_moment = 0.9 * state.first_moment + 0.1 * grad
            state.second_moment = 0.95 * state.second_moment + 0.05 * grad**2
            size = np.sqrt(state.second_moment / (1 - 0.95**state.count)) + 1e-8
            state.weight = state.weight - rate * state.first_moment / (1 - 0.9**state.count) / size
            self.each(step, "updated", state.weight)
        return self

    def finish(self, **info):
        roles = {name: {"role": "trained", "paired": "by name"} for name in NAMES}
        self.writer.finish({"backend": "capture", "precision": "lifted", **info}, SETTINGS, parameters=roles)
        return self.writer.directory


@pytest.fixture
def runs(tmp_path):
    """`load(saved, fresh)` gives the parts of the state that a faulty load ends with."""
    numbers = itertools.count()

    def folder():
        return tmp_path / f"dump{next(numbers)}"

    def loaded(saved, load):
        return SimpleNamespace(**vars(saved) | (load(saved, fresh()) if load else {}))

    def unbroken(side="whole", with_state=(3,)):
        return Process(folder(), fresh()).train((1, 2, 3), with_state).finish(side=side)

    def parts(side="broken", load=None, leave_out=lambda key: False, later=(3,), **info):
        first = Process(folder(), fresh()).train((1, 2))
        (saved := Process(first.writer.directory / layout.SAVED, first.state)).record_state(3)
        saved.finish()
        second = Process(folder(), loaded(first.state, load), leave_out).train(later, (3,))
        return first.finish(side=side, has_saved_state=True, **info), second.finish(side=side, resumed_at=3)

    def resumed(*args, **options):
        """As a case does it."""
        prepend(*(both := parts(*args, **options)))
        return both[1]

    def restarted(load=None):
        """As a user's command does it: the capture sees only the second process, and counts from 1."""
        state = loaded(Process(folder(), fresh()).train((1, 2)).state, load)
        state.skipped = 2
        return Process(folder(), state).train((1,), (1,)).finish(side="broken", resumed_after=2)

    return SimpleNamespace(unbroken=unbroken, parts=parts, resumed=resumed, restarted=restarted)
