"""Capturing a user's command: the variables that load the capture into its processes, and completing the dump."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from alignment import locations
from alignment.capture.isolation import open_reference
from alignment.dump import layout
from alignment.dump.checkpoint import open_checkpoint
from alignment.dump.model import Dump
from alignment.dump.reader import is_dump, open_dump
from alignment.errors import AlignError
from alignment.files import read_text
from alignment.pairing.name_maps import BUNDLED, load_map
from alignment.spec.capture import FAILURE_SUFFIX, VARIABLE, CaptureOptions

# It holds nothing but a sitecustomize, so no module of the harness's environment reaches a trainer.
_BOOT = locations.PACKAGE / "capture" / "boot"


@contextlib.contextmanager
def capture_environment(options: CaptureOptions, base: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """The variables to add to a command whose environment is `base`.

    If the block raises after a rank has said why capturing failed, that reason is put before the error's own.
    """
    _check(options)
    anchored = dataclasses.replace(
        options,
        out=str(Path(options.out).absolute()),
        run=options.run or uuid.uuid4().hex,
        isolate=options.isolate and str(Path(options.isolate).absolute()),
        checkpoint=options.checkpoint and str(Path(options.checkpoint).absolute()),
        names=tuple(name if name in BUNDLED else str(Path(name).absolute()) for name in options.names),
    )
    options.pending.mkdir(parents=True)
    path = os.pathsep.join(filter(None, [str(_BOOT), base.get("PYTHONPATH")]))
    try:
        yield {"PYTHONPATH": path, VARIABLE: anchored.to_json()}
    except BaseException as error:
        reason = _failure(options)
        _discard(options)
        if reason and type(error) is AlignError:
            raise AlignError(f"{reason}\n{error}") from None
        raise


def finish_capture(options: CaptureOptions) -> Dump:
    """Complete and open the dump. Call this only after the command has exited with status 0."""
    out = Path(options.out)
    try:
        if reason := _failure(options):
            raise AlignError(reason)
        if not is_dump(out):
            raise AlignError(
                f"{out}: nothing was captured: no process called a Torch or Paddle model in training mode. "
                f"If one did, the command has dropped PYTHONPATH or {VARIABLE}, or runs Python with -I, -E or -S"
            )
        # Rank 0's comes last, since a dump without it is incomplete.
        for manifest in sorted(options.pending.glob("manifest*.json"), reverse=True):
            manifest.rename(out / manifest.name)
        return open_dump(out)
    except BaseException:
        (out / layout.manifest_name(0)).unlink(missing_ok=True)
        raise
    finally:
        _discard(options)


def _check(options: CaptureOptions) -> None:
    """Refuse what can be refused before the command has spent any time."""
    out = Path(options.out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise AlignError(f"{out}: exists and is not an empty directory; choose a new one")
    if options.steps and options.last_step and max(options.steps) > options.last_step:
        raise AlignError(f"step {max(options.steps)} is asked for, but the last step is {options.last_step}")
    for name in options.names:
        load_map(name)
    if options.checkpoint:
        open_checkpoint(Path(options.checkpoint))
    if options.isolate:
        open_reference(Path(options.isolate))


def _failure(options: CaptureOptions) -> str | None:
    """The earliest reason that a rank gave: the other ranks' usually follow from it."""
    files = sorted(options.pending.glob(f"*{FAILURE_SUFFIX}"), key=lambda file: file.stat().st_mtime_ns)
    return read_text(files[0]) if files else None


def _discard(options: CaptureOptions) -> None:
    shutil.rmtree(options.pending, ignore_errors=True)
