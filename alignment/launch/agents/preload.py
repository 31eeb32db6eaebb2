"""Importing modules ahead of a fork, and learning what would make a forked process differ from a new one."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from alignment.worker.code_state import loaded_files

Readers = dict[str, list[str]]  # a variable -> the modules that asked for it
# jemalloc, which pyarrow brings, has its own handlers for a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


def import_all(modules: Sequence[str], watched: Collection[str]) -> Readers:
    """Import the modules, and say which of the `watched` variables were read meanwhile."""
    readers = _named_at_start_up(watched)
    gc.disable()  # collecting among a million objects that live for good would cost seconds
    with _watching(watched, readers):
        for module in modules:
            importlib.import_module(module)
    gc.freeze()  # or each child would copy every page that its collector visits
    gc.enable()
    return readers


def _named_at_start_up(watched: Collection[str]) -> Readers:
    """These two modules ran before anything could be watched, so a variable that they name counts as read."""
    readers: Readers = {}
    for module in ("sitecustomize", "usercustomize"):
        if file := getattr(sys.modules.get(module), "__file__", None):
            for name in set(re.findall(r"\w+", Path(file).read_text(errors="replace"))).intersection(watched):
                readers.setdefault(name, []).append(module)
    return readers


@contextlib.contextmanager
def _watching(watched: Collection[str], readers: Readers) -> Iterator[None]:
    kind: Any = type(os.environ)
    original = kind.__getitem__

    def read(environ: Any, key: str | bytes) -> Any:
        if isinstance(key, str | bytes) and (name := os.fsdecode(key)) in watched:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
                frame = frame.f_back
            if (module := str(frame.f_globals.get("__name__"))) not in readers.setdefault(name, []):
                readers[name].append(module)
        return original(environ, key)

    kind.__getitem__ = read
    try:
        yield
    finally:
        kind.__getitem__ = original


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which `lost_threads` has looked at
        return os.fork()


def lost_threads() -> list[str]:
    """The threads that a child would lack, and might wait for: OpenMP's pool, or those of a device's driver."""
    # OpenBLAS ends its own threads before a fork and starts them again on demand, so fork once before counting.
    if not (pid := fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(task.name) != threading.get_native_id():
                names.append((task / "comm").read_text().strip())
    return [name for name in names if name not in _HARMLESS_THREADS]


class LoadedCode:
    """Make one before importing, and call `settle` after. It then tells whether a new process would load the same."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns = started_ns
        self._folders = {folder: _importable(folder) for folder in sys.path}
        self._files: dict[str, tuple[int, ...] | None] = {}
        self._edited_meanwhile: str | None = None

    def settle(self) -> None:
        self._folders = {folder: _importable(folder) for folder in sys.path} | self._folders
        path_files = (str(file) for folder in self._folders for file in Path(folder).glob("*.pth"))
        self._files = {file: _state(file) for file in (*loaded_files(), *path_files, sys.executable)}
        edited = (file for file, state in self._files.items() if state and state[0] >= self._started_ns)
        self._edited_meanwhile = next(edited, None)

    def changed(self) -> str | None:
        """A file or folder that is no longer as it was when it was imported."""
        files = (file for file, state in self._files.items() if _state(file) != state)
        folders = (folder for folder, names in self._folders.items() if _importable(folder) != names)
        return self._edited_meanwhile or next(files, None) or next(folders, None)


def _state(file: str) -> tuple[int, ...] | None:
    """It begins with the time of the last change, which no program can set back as it can the modification time."""
    try:
        stat = os.stat(file)  # noqa: PTH116 (thousands before each fork, and Path takes four times as long)
    except OSError:
        return None
    return stat.st_ctime_ns, stat.st_size, stat.st_ino


def _importable(folder: str) -> set[str]:
    """What a folder on the import path holds that could shadow a module, or add to the path."""
    try:
        with os.scandir(folder) as entries:
            names = {each.name for each in entries if each.is_dir() or each.name.endswith((".py", ".so", ".pth"))}
    except OSError:
        return set()
    return names - {"__pycache__"}
