"""The process's one session, and what the frameworks' hooks tell it. Like those hooks, this state is global."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from alignment.attach.session import Session
from alignment.attach.subject import Subject
from alignment.errors import AlignError
from alignment.files import write_atomic
from alignment.spec.capture import FAILURE_SUFFIX, CaptureOptions

_sessions: dict[int, Session] = {}  # by process, so that a forked data loader finds none
_updating: list[Any] = []  # optimizers whose step is under way: one may wrap another


def current() -> Session | None:
    session = _sessions.get(os.getpid())
    return None if session is None or session.done else session


def training() -> Session | None:
    """The session, between a step's first forward pass and its update."""
    session = current()
    return None if session is None or session.recorder.paused else session


def begin(options: CaptureOptions, subject: Subject) -> Session:
    if current():
        raise AlignError("this process is being captured already")
    session = _sessions[os.getpid()] = Session(options, subject)
    _updating.clear()
    try:
        session.add(subject)
    except BaseException:
        session.abandon()
        raise
    return session


def backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if (session := training()) is None:
        return original(tensors, *args, **kwargs)
    for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
        if not session.recorder.recomputing and isinstance(tensor, session.subject.tensor_type):
            session.losses.backpropagated(tensor)
    with session.backward():
        return original(tensors, *args, **kwargs)


def before_step(optimizer: Any, *_: Any) -> None:
    _updating.append(optimizer)
    if len(_updating) == 1 and (session := current()):
        session.before_update(optimizer)


def after_step(optimizer: Any, *_: Any) -> None:
    _updating.pop()
    if not _updating and (session := current()):
        session.after_update(optimizer)


def step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    before_step(optimizer)
    result = original(optimizer, *args, **kwargs)
    after_step(optimizer)
    return result


def _report(options: CaptureOptions, error: BaseException) -> None:
    file = options.pending / f"{os.uname().nodename}.{os.getpid()}{FAILURE_SUFFIX}"
    if options.pending.is_dir() and not file.exists():
        write_atomic(file, str(error).encode(errors="replace"))


@contextlib.contextmanager
def reporting(options: CaptureOptions) -> Iterator[None]:
    """Leave the reason for a failure where the command's caller looks, even if the trainer swallows the exception."""
    try:
        yield
    except AlignError as error:
        _report(options, error)
        raise


class Search:
    """Finds a command's model: the outermost module with trainable parameters that is called in training mode."""

    def __init__(self, options: CaptureOptions, subject_of: Callable[..., Subject]) -> None:
        self._options, self._subject_of = options, subject_of
        self._seen: set[int] = set()
        self._session: Session | None = None
        self.over = False  # once a step is complete, every chunk of the model has been called

    def is_new(self, module: Any) -> bool:
        if session := self._session:
            self.over = session.done or session.recorder.step > 1
            if session.in_forward or session.recorder.recomputing:
                return False
        return not self.over and module.training and id(module) not in self._seen

    def found(self, module: Any, members: Iterable[Any]) -> None:
        self._seen.update(map(id, members))
        options = self._options
        with reporting(options):
            subject = self._subject_of(module, mapped=bool(options.names))
            if self._session:
                self._add_chunk(self._session, subject)
            elif options.ranks and max(options.ranks) >= subject.world_size:
                raise AlignError(f"rank {max(options.ranks)} was asked for, but there are only {subject.world_size}")
            elif options.ranks and subject.rank not in options.ranks:
                if options.lift:  # a rank that is left out still has to compute like the others
                    subject.lift()
                self.over = True
            else:
                self._session = begin(options, subject)
                atexit.register(self._finish, self._session, os.getpid())

    def _add_chunk(self, session: Session, subject: Subject) -> None:
        if not (subject.chunked and session.subject.chunked):
            first, second = (type(each.model).__name__ for each in (session.subject, subject))
            raise AlignError(
                f"the command trains both a {first} and a {second}, and neither calls the other; "
                "name the model with alignment.capture_model"
            )
        session.add(subject)

    def _finish(self, session: Session, process: int) -> None:
        if process != os.getpid():
            return
        with contextlib.suppress(AlignError), reporting(self._options):
            # A script that pipes the trainer into `tee` ends with status 0 whatever the trainer's was.
            if (error := getattr(sys, "last_value", None)) is not None:
                session.abandon()
                cause = error if isinstance(error, AlignError) else f"{type(error).__name__}: {error}"
                raise AlignError(f"rank {session.subject.rank}: {cause}")
            session.finish(self._options.pending)
