"""The Torch and Paddle environments, made from the lists of released versions in requirements/.

The lists hold every dependency, by name and exact version, and are installed without resolving. Each environment's
stamp records its state and the digest of its list. `align setup` then does this:

- Released, with the same list: nothing.
- Released, with a changed list: it installs what changed. Packages that the user added stay.
- Cut off or failed: it makes the environment anew. Until then `align run` refuses it.
- Prepared by `align pin`: it keeps that and says so, or stops if the list has changed since.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import filelock
from uv import find_uv_bin

from alignment import locations
from alignment.errors import AlignError
from alignment.files import read_json_object, read_text, write_atomic
from alignment.launch import python312
from alignment.launch.tools import uv
from alignment.validation import Strict, validate

FRAMEWORKS = ("torch", "paddle")
REQUIREMENTS = Path(__file__).with_name("requirements")
STAMP_FILE = "align-stamp.json"

State = Literal["installing", "released", "pinned"]


class Stamp(Strict):
    version: Literal[1] = 1
    state: State
    requirements_sha256: str


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def base_python() -> str:
    python = python312.find(find_uv_bin(), locations.environments() / "python")
    if python is None:
        raise AlignError(python312.ADVICE)
    return python


@contextmanager
def exclusive() -> Iterator[None]:
    """Keep any other `align setup` or `align pin` out of the environments."""
    folder = locations.environments()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say(f"waiting for another install in {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Environment:
    framework: str

    @property
    def folder(self) -> Path:
        return locations.environments() / self.framework

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return self.folder / "lib" / "python3.12" / "site-packages"

    @property
    def variable(self) -> str:
        """The variable with which a user selects an interpreter of their own instead."""
        return f"ALIGN_{self.framework.upper()}_PYTHON"

    @property
    def requirements(self) -> Path:
        return REQUIREMENTS / f"{self.framework}.txt"

    def released_versions(self) -> dict[str, str]:
        return dict(re.findall(r"^([\w.-]+)==(\S+)", read_text(self.requirements), re.MULTILINE))

    def stamp(self) -> Stamp | None:
        path = self.folder / STAMP_FILE
        return validate(Stamp, read_json_object(path), path) if path.exists() else None

    def problem(self) -> str | None:
        """Why no side should train here, with the command that fixes it."""
        stamp = self.stamp()
        if not self.python.exists():
            return f"there is no {self.framework} environment: run `align setup`"
        if stamp and stamp.state == "installing":
            return f"the install of the {self.framework} environment did not finish: run `align setup`"
        return None

    def mark(self, state: State) -> None:
        write_atomic(self.folder / STAMP_FILE, self._stamp_for(state).model_dump_json())

    def pip(self, command: str, *arguments: str | Path, failure: str, live: bool = False) -> None:
        uv("pip", command, "--python", self.python, *arguments, failure=failure, live=live)

    def install(self, *arguments: str | Path, failure: str, live: bool = False) -> None:
        """Exactly what is named, and compiled: importing the Torch stack takes 42 s without bytecode and 9 s with."""
        self.pip("install", "--no-deps", "--compile-bytecode", *arguments, failure=failure, live=live)

    def release(self) -> None:
        """Bring the environment to the released versions, whatever it held."""
        stamp = self.stamp()
        if stamp == self._stamp_for("released") and self.python.exists():
            say(f"{self.framework}: up to date")
            return
        say(f"{self.framework}: installing {len(self.released_versions())} packages into {self.folder}")
        # A cut-off install leaves packages that look whole, and a fork can carry the released version number.
        if not self.python.exists() or (stamp and stamp.state != "released"):
            self._create()
        self.mark("installing")
        self.install("-r", self.requirements, failure=f"cannot install {self.requirements}", live=sys.stderr.isatty())
        self.mark("released")

    def set_up(self) -> None:
        """As `release`, but what the user chose stays: their own interpreter, or the work of `align pin`."""
        if os.environ.get(self.variable):
            say(f"{self.framework}: skipped, because {self.variable} is set")
        elif (stamp := self.stamp()) is None or stamp.state != "pinned":
            self.release()
        elif stamp == self._stamp_for("pinned") and self.python.exists():
            say(f"{self.framework}: NOT the released versions; run `align pin` without arguments to restore them")
        else:
            raise AlignError(f"{self.folder}: prepared by `align pin`, and now out of date: run `align pin` again")

    def _stamp_for(self, state: State) -> Stamp:
        return Stamp(state=state, requirements_sha256=hashlib.sha256(self.requirements.read_bytes()).hexdigest())

    def _create(self) -> None:
        if self.folder.is_dir() and any(self.folder.iterdir()) and not (self.folder / "pyvenv.cfg").exists():
            raise AlignError(f"{self.folder}: holds something other than an environment; move it, or set ALIGN_ENVS")
        python = base_python()
        uv("venv", "--clear", "--no-project", "--python", python, self.folder, failure=f"cannot create {self.folder}")
