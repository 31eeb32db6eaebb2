"""Writing large files from a background thread, through a few buffers that are used again and again.

New memory is the main cost of writing: each page of a copy, and each page of the page cache, has to be found and
cleared. So full buffers go straight to the disk (O_DIRECT), unless the file system refuses that or is slow at it.
"""

from __future__ import annotations

import mmap
import os
import queue
import threading
import time
from pathlib import Path

import numpy as np

BUFFER_BYTES = 4 << 20
BUFFERS = 16
_TRIAL_BYTES = 64 << 20  # written directly before the disk's speed is judged
_SLOW_DISK = 400e6  # bytes a second; below it, the page cache is the quicker way


class Spool:
    """Appends to one file at a time. A failure of the background thread is raised by a later call."""

    def __init__(self) -> None:
        self._free: queue.LifoQueue[mmap.mmap] = queue.LifoQueue()
        for _ in range(BUFFERS):  # aligned to pages, and shared, so that a fork cannot disturb a direct write
            self._free.put(mmap.mmap(-1, BUFFER_BYTES))
        self._full: queue.Queue[tuple[mmap.mmap, int] | None] = queue.Queue()
        self._buffer, self._used, self._position = self._free.get(), 0, 0
        self._file: int | None = None
        self._direct: int | None = None  # the same file, opened for direct writes
        self._direct_bytes, self._direct_seconds = 0, 0.0
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._drain, name="align-dump-writer", daemon=True)
        self._thread.start()

    def open(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._used = self._position = 0
        try:
            self._direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
        except (AttributeError, OSError):
            self._direct = None

    def append(self, data: np.ndarray) -> None:
        """`data` is flat bytes, which the caller may change as soon as this returns."""
        while data.size:
            if self._failure:
                raise self._failure
            count = min(data.size, BUFFER_BYTES - self._used)
            np.frombuffer(self._buffer, np.uint8, count, self._used)[:] = data[:count]
            data, self._used = data[count:], self._used + count
            if self._used == BUFFER_BYTES:
                self._full.put((self._buffer, self._position))
                self._buffer, self._used, self._position = self._free.get(), 0, self._position + BUFFER_BYTES

    def close(self, header: bytes) -> None:
        """Write what is left, and last of all `header`, over the start of the file."""
        self._full.join()
        try:
            if self._failure:
                raise self._failure
            self._write(memoryview(self._buffer)[: self._used], self._position)
            self._write(memoryview(header), 0)
        finally:
            self._close_file()

    def stop(self) -> None:
        """End the thread and free the buffers. A file that is still open stays as it is."""
        if self._thread.is_alive():
            self._full.put(None)
            self._thread.join()
            self._free = queue.LifoQueue()
        self._close_file()

    def _close_file(self) -> None:
        files, self._file, self._direct = (self._file, self._direct), None, None
        for file in files:
            if file is not None:
                os.close(file)

    def _drain(self) -> None:
        while (item := self._full.get()) is not None:
            buffer, position = item
            try:
                if not self._failure and not self._wrote_directly(buffer, position):
                    self._write(memoryview(buffer), position)
            except Exception as error:  # draining goes on, so that the training thread never blocks
                self._failure = error
            self._free.put(buffer)
            self._full.task_done()

    def _wrote_directly(self, buffer: mmap.mmap, position: int) -> bool:
        if self._direct is None or _TRIAL_BYTES <= self._direct_bytes < _SLOW_DISK * self._direct_seconds:
            return False
        start = time.perf_counter()
        try:
            count = os.pwrite(self._direct, buffer, position)
        except OSError:  # if the disk is at fault, the ordinary write says so
            return False
        self._direct_bytes += count
        self._direct_seconds += time.perf_counter() - start
        return count == len(buffer)

    def _write(self, data: memoryview, position: int) -> None:
        assert self._file is not None
        while data:
            count = os.pwrite(self._file, data, position)
            data, position = data[count:], position + count
