"""The Python interface, which `alignment` exports. See docs/capture.md."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from alignment.capture import follower
from alignment.capture.session import Session
from alignment.errors import AlignError, ExitStatus
from alignment.pairing.sites import Site
from alignment.spec.capture import CaptureOptions

if TYPE_CHECKING:
    from alignment.result import Result

PathLike = str | os.PathLike[str]
TensorT = TypeVar("TensorT")


class Capture:
    """A capture in progress."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def record(self, name: str, tensor: TensorT) -> TensorT:
        """Record one more tensor in the current microbatch.

        Use the returned tensor, so that its gradient is recorded too.
        """
        session, recorder = self._session, self._session.recorder
        if not isinstance(tensor, recorder.adapter.tensor_type):
            raise AlignError(f"{name}: expected a {session.stack.framework} tensor, found {type(tensor).__name__}")
        if recorder.paused and not session.done and not session.in_forward and session.stack.is_training():
            raise AlignError(f"{name}: record it after the model's forward pass has begun, and before the update")
        if call := session.call_number("output", name):
            name += f"#{call + 1}"
        return recorder.tap("output", tensor, Site(name, name))


@contextlib.contextmanager
def capture_model(
    model: Any,
    out: PathLike,
    *,
    side: str = "",
    steps: Iterable[int] | None = None,
    include: Iterable[str] = ("*",),
    exclude: Iterable[str] = (),
    digests_only: bool = False,
    sketch: bool = False,
    isolate: PathLike | None = None,
    names: Iterable[PathLike] = (),
) -> Iterator[Capture]:
    """Write a dump of the training steps that a Torch or Paddle model takes in the block, unless that raises."""
    frameworks = {base.__module__.partition(".")[0] for base in type(model).__mro__} & {"torch", "paddle"}
    if not frameworks or not hasattr(model, "named_parameters"):
        raise AlignError(f"expected a torch.nn.Module or a paddle.nn.Layer, found {type(model).__name__}")
    options = CaptureOptions(
        out=os.fspath(out),
        side=side,
        steps=None if steps is None else tuple(steps),
        include=_texts(include),
        exclude=_texts(exclude),
        digests_only=digests_only,
        sketch=sketch,
        isolate=None if isolate is None else os.fspath(isolate),
        names=_texts(names),
    )
    hooks = importlib.import_module(f"alignment.capture.frameworks.{frameworks.pop()}_hooks")
    session = follower.begin(options, hooks.stack_of(model, options))
    try:
        yield Capture(session)
    except BaseException:
        session.abandon()
        raise
    session.finish()


def _texts(values: Iterable[PathLike]) -> tuple[str, ...]:
    return tuple(os.fspath(each) for each in ([values] if isinstance(values, str | os.PathLike) else values))


def assert_aligned(
    a: PathLike,
    b: PathLike,
    *,
    gate: Literal["rounding", "bitwise"] = "rounding",
    steps: int | None = None,
    common_steps: bool = False,
    ignore: Iterable[str] = (),
    uint16: Literal["bfloat16", "integer"] | None = None,
) -> Result:
    """`align diff A B`. Raises AssertionError with the diagnosis, or AlignError if they could not be compared."""
    __tracebackhide__ = True
    if gate not in ("rounding", "bitwise"):
        raise AlignError(f"gate must be 'rounding' or 'bitwise', found {gate!r}")
    if uint16 not in (None, "bfloat16", "integer"):
        raise AlignError(f"uint16 must be 'bfloat16' or 'integer', found {uint16!r}")
    if steps is not None and (type(steps) is not int or steps < 1):
        raise AlignError(f"steps must be a whole number from 1, found {steps!r}")
    try:
        from alignment.compare.diff import diff_dumps
        from alignment.dump.readers import ReadOptions, open_pair
        from alignment.report.terminal import render
    except (ImportError, SyntaxError) as error:
        raise AlignError(f"comparing needs the harness's environment ({error}); run `align diff {a} {b}`") from None
    options = ReadOptions(steps=steps, common_steps=common_steps, ignore=_texts(ignore), uint16=uint16)
    result = diff_dumps(*open_pair(Path(a), Path(b), options), gate)
    if result.exit_status == ExitStatus.ERROR:
        raise AlignError(result.error)
    if result.exit_status != ExitStatus.ALIGNED:
        raise AssertionError(render(result))
    return result
