"""Running git and uv, with their failures as messages."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from alignment.errors import AlignError

# git sets these for its hooks, and they would turn every command here on the caller's repository.
_GIT_LOCATION = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_QUERY = re.compile(r"(://[^\s?]+)\?[^\s'\"]+")


def without_secrets(text: str) -> str:
    """`text` with the user, password and query of each URL hidden; a signed URL keeps its token in the query."""
    return _QUERY.sub(r"\1?***", _CREDENTIALS.sub("***@", text))


def _run(command: Sequence[str | Path], failure: str, variables: Mapping[str, str], live: bool = False) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _GIT_LOCATION}
    try:
        done = subprocess.run(
            command,
            env={**environment, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if live else subprocess.PIPE,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise AlignError(f"{failure}: cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        lines = (done.stderr or "").strip().splitlines() or [f"exit status {done.returncode}"]
        raise AlignError(without_secrets("\n  ".join([failure, *lines[-20:]])))
    return done.stdout.rstrip()


def git(directory: Path, *arguments: str, failure: str) -> str:
    return _run(["git", "-C", directory, *arguments], failure, {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"})


def uv(*arguments: str | Path, failure: str, live: bool = False) -> None:
    """If `live`, uv draws its own progress, and its complaints go to the terminal and not into the error."""
    # Paddle's builds are published as 0.0.0 whatever their metadata says, which uv otherwise refuses.
    _run([find_uv_bin(), *arguments], failure, {"UV_SKIP_WHEEL_FILENAME_CHECK": "1"}, live)
