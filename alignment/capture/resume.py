"""The optimizer's state as a step finds it, and what a process leaves for the one that resumes its run."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from alignment.capture.recorder import Recorder
from alignment.dump import layout
from alignment.dump.keys import MOMENT_KINDS, STEP_COUNT
from alignment.dump.writer import DumpWriter
from alignment.pairing.pairer import Held

if TYPE_CHECKING:
    from alignment.capture.session import Session


class Resume:
    def __init__(self, session: Session) -> None:
        self._session, self._options = session, session.options
        self._saved: Recorder | None = None  # what the next process must find, under the keys that it will give it
        self._chunks = 0
        self._count: int | None = None  # as the step at hand found it, if it was recorded
        if self._options.handover:
            session.info["processes"] = [os.getpid()]
        if self._options.first_step > 1:
            session.info["resumed_at"] = self._options.first_step

    def as_first_found(self, held: Sequence[Held]) -> list[Held]:
        """Parameters are placed by their values. Those of step 1 serve again, so a wrong load cannot move one."""
        options, self._chunks = self._options, self._chunks + 1
        if not (options.handover and self._session.recorder.pairers):
            return list(held)
        folder = Path(options.handover, f"first_weights.rank{self._session.stack.rank}.{self._chunks}")
        files = [folder / f"{each.native}.npy" for each in held]
        if options.first_step > 1:
            reads = (functools.partial(np.load, file) for file in files)
            return [dataclasses.replace(each, read=read) for each, read in zip(held, reads, strict=True)]
        folder.mkdir(parents=True)
        for each, file in zip(held, files, strict=True):
            np.save(file, each.read())
        return list(held)

    def before_update(self, optimizer: Any) -> None:
        """A user's trainer that was resumed shows it by an optimizer that has counted steps already."""
        session, recorder = self._session, self._session.recorder
        wanted = recorder.step in self._options.state_steps or (recorder.step == 1 and "resumed_after" in session.info)
        self._count = self._record(recorder, optimizer) if wanted and recorder.active else None

    def after_update(self, optimizer: Any) -> None:
        session, options, step = self._session, self._options, self._session.recorder.step
        if self._count is not None and (count := session.stack.steps_taken(optimizer)) > self._count + 1:
            session.note(f"the optimizer's step count went from {self._count} to {count} in one step")
        if options.save_to and step == options.last_step and step + 1 in options.state_steps:
            stack, prefix = session.stack, session.recorder.prefix
            place: dict[str, Any] = {"rank": stack.rank, "world_size": stack.world_size, "stage": stack.stage}
            writer = DumpWriter(
                Path(options.out, layout.SAVED),
                **place,
                run=options.run,
                digests_only=options.digests_only,
                sketch=options.sketch,
            )
            self._saved = Recorder(stack.adapter, writer, dataclasses.replace(options, steps=None), prefix=prefix)
            self._saved.step = step + 1
            self._record(self._saved, optimizer)

    def finish(self) -> None:
        """The weights come last: a trainer may still change them after its optimizer's step."""
        if self._saved:
            weight = self._session.stack.weight
            self._saved.parameters("weight", ((weight(each.tensor), each.sites) for each in self._session.parameters))
            self._saved.writer.finish({})
            self._session.info["has_saved_state"] = True

    def _record(self, recorder: Recorder, optimizer: Any) -> int | None:
        """Returns the step count. Nothing is recorded of an optimizer that is not known to be Adam."""
        stack, trained = self._session.stack, list(self._session.update.trained())
        found = stack.moments([each.tensor for each in trained], optimizer)
        if found is None:
            return None
        for each, moments in zip(trained, found, strict=True):
            for kind, moment in zip(MOMENT_KINDS, moments, strict=True):
                recorder.parameters(kind, [(moment, each.sites)])
            recorder.parameters("master", [(stack.master(each.tensor, optimizer), each.sites)])
        recorder.scalar(*STEP_COUNT, count := stack.steps_taken(optimizer), "int64")
        return count
