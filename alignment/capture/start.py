"""What a captured command's processes do at start-up: nothing, until they import Torch or Paddle."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from pathlib import Path

from alignment.capture.imports import after_import
from alignment.spec.capture import VARIABLE, CaptureOptions

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "paddle.distributed.launch", "fleetrun"}


def wait_for_frameworks() -> None:
    if _LAUNCHERS & {Path(word).name for word in sys.orig_argv[1:4]}:
        return
    options = CaptureOptions.from_json(os.environ[VARIABLE])
    for framework in ("torch", "paddle"):
        after_import(framework, functools.partial(_search, framework, options))


def _search(framework: str, options: CaptureOptions) -> None:
    importlib.import_module(f"alignment.capture.frameworks.{framework}_hooks").search(options)
