"""Finding a trainer's model, and forwarding the events of the frameworks' hooks to its session."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from alignment.capture import current
from alignment.capture.session import Session
from alignment.capture.stack import Stack
from alignment.errors import AlignError
from alignment.files import write_atomic
from alignment.spec.capture import FAILURE_SUFFIX, CaptureOptions


def begin(options: CaptureOptions, stack: Stack) -> Session:
    if current.session():
        raise AlignError("this process is being captured already")
    session = current.sessions[os.getpid()] = Session(options, stack)
    try:
        session.add(stack)
    except BaseException:
        session.abandon()
        raise
    return session


def backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if (session := current.training()) is None:
        return original(tensors, *args, **kwargs)
    adapter = session.recorder.adapter
    given = args[0] if args else kwargs.get("grad_tensors", kwargs.get("grad_tensor"))
    roots, starts = (list(each) if isinstance(each, list | tuple) else [each] for each in (tensors, given))
    for root, start in zip(roots, starts + [None] * len(roots), strict=False):
        if not session.recorder.recomputing and isinstance(root, adapter.tensor_type):
            session.objective.backpropagated(root, start)
    adapter.before_backward(roots)
    with session.backward():
        return original(tensors, *args, **kwargs)


def stepping(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """One optimizer may wrap another. The outermost counts."""
    session = current.session()
    return session.stepping(optimizer) if session and not session.in_step else contextlib.nullcontext()


def session_of_loss(framework: str, logits: Any, labels: Any) -> Session | None:
    """The session, if a cross-entropy of these is a loss that it follows."""
    session = current.training()
    if session is None or session.stack.framework != framework or labels.is_floating_point():
        return None
    if session.in_forward:
        return session if session.stack.follows_cross_entropy else None
    is_own = session.recorder.recomputing and not session.stack.follows_cross_entropy
    return session if session.recorder.adapter.needs_gradient(logits) and not is_own else None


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

    def __init__(self, options: CaptureOptions, stack_of: Callable[..., Stack]) -> None:
        self._options, self._stack_of = options, stack_of
        self._seen: set[int] = set()
        self._session: Session | None = None
        self.over = False  # once a step is complete, every chunk of the model has been called

    def is_new(self, module: Any) -> bool:
        if session := self._session:
            self.over = session.done or session.recorder.step > self._options.first_step
            if session.in_forward or session.recorder.recomputing:
                return False
        return not self.over and module.training and id(module) not in self._seen

    def found(self, module: Any, members: Iterable[Any]) -> None:
        self._seen.update(map(id, members))
        options = self._options
        with reporting(options):
            stack = self._stack_of(module, options)
            if self._session:
                self._add_chunk(self._session, stack)
            elif options.ranks and max(options.ranks) >= stack.world_size:
                raise AlignError(f"rank {max(options.ranks)} was asked for, but there are only {stack.world_size}")
            elif options.ranks and stack.rank not in options.ranks:
                if options.lift:  # a rank that is left out still has to compute like the others
                    stack.lift()
                self.over = True
            else:
                self._session = begin(options, stack)
                if options.pending.is_dir():  # a worker completes its own dump
                    atexit.register(self._finish, self._session, os.getpid())

    def _add_chunk(self, session: Session, stack: Stack) -> None:
        if not (stack.chunked and session.stack.chunked):
            first, second = (type(each.model).__name__ for each in (session.stack, stack))
            raise AlignError(
                f"the command trains both a {first} and a {second}, and neither calls the other; "
                "name the model with alignment.capture_model"
            )
        session.add(stack)

    def _finish(self, session: Session, process: int) -> None:
        if process != os.getpid():
            return
        with contextlib.suppress(AlignError), reporting(self._options):
            # A script that pipes the trainer into `tee` ends with status 0 whatever the trainer's was.
            if (error := getattr(sys, "last_value", None)) is not None:
                session.abandon()
                cause = error if isinstance(error, AlignError) else f"{type(error).__name__}: {error}"
                raise AlignError(f"rank {session.stack.rank}: {cause}")
            session.finish(self._options.pending)
