"""What a file does not say about itself, and what the user leaves out."""

from __future__ import annotations

import fnmatch
import glob
import shlex
from dataclasses import dataclass
from typing import Literal

MAIN = "main"
PRINTED = "printed"  # for --ignore: all that a text log prints for each step, except its anchors


@dataclass(frozen=True)
class ReadOptions:
    microbatches: int = 1  # that each rank of an anchor log runs in a step
    order_a: tuple[str, ...] = (MAIN,)  # the losses that a microbatch prints in the first, or only, anchor log
    order_b: tuple[str, ...] = (MAIN,)
    steps: int | None = None  # the run must have reached this step
    verify: bool = False
    allow_pickle: bool = False
    ignore: tuple[str, ...] = ()  # patterns of files, tensors and loss terms
    common_steps: bool = False  # steps that a side did not log are left out
    uint16: Literal["bfloat16", "integer"] | None = None

    def ignores(self, *names: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.ignore for name in names)


def ignore_flag(name: str) -> str:
    """The words that leave out exactly `name`, as they are typed in a shell."""
    return f"--ignore{'=' if name.startswith('-') else ' '}{shlex.quote(glob.escape(name))}"
