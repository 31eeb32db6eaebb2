"""The floating-point buffers that a capture does not record, watched so that those that change can be named."""

from __future__ import annotations

import hashlib

from alignment.capture.parameters import Parameter
from alignment.capture.stack import Stack

_MOST_NAMED = 4


class UnrecordedBuffers:
    def __init__(self, stack: Stack, recorded: list[Parameter]) -> None:
        self._stack = stack
        ids = {id(each.tensor) for each in recorded}
        self._recorded = {name for name, buffer in stack.model.named_buffers() if id(buffer) in ids}
        self._first = self._digests()

    def changed(self) -> list[str]:
        """A buffer whose values cannot be read counts as changed."""
        return [name for name, digest in self._digests().items() if not digest or digest != self._first.get(name)]

    def _digests(self) -> dict[str, bytes | None]:
        digests: dict[str, bytes | None] = {}
        for name, buffer in (*self._stack.model.named_buffers(), *self._stack.statistics().items()):
            if name not in self._recorded and buffer.is_floating_point():
                try:
                    digests[name] = hashlib.sha256(self._stack.adapter.export(buffer)[0].tobytes()).digest()
                except (RuntimeError, TypeError, ValueError):  # it is sparse, or has no storage
                    digests[name] = None
        return digests


def note_about(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    listed = ", ".join(names[:_MOST_NAMED]) + more
    return f"buffers that changed during the run were not recorded, so they are not compared: {listed}"
