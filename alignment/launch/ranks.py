"""What the ranks of a launch have reported, and what went wrong when they stop or fall silent."""

from __future__ import annotations

import json
import math
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from alignment.launch.processes import tail
from alignment.spec.protocol import ERROR, PROGRESS

_TAIL_BYTES = 1 << 16
_STACK_FRAMES = 8
_OUR_FRAMES = re.compile(r"runpy|launch/agents/")
_LOST_PEER = re.compile(
    r"Connection (reset|closed) by peer|Broken pipe|remote process exited|Socket closed|Failed to recv, got 0 bytes"
)


@dataclass
class Rank:
    number: int
    events: Path
    log: Path
    progress: str = ""
    error: str = ""
    status: int | None = None
    failed_at: float = math.inf
    ended: bool = False  # its log is complete
    _read: int = 0

    @property
    def failed(self) -> bool:
        return self.failed_at < math.inf

    def lost_a_peer(self) -> bool:
        return bool(_LOST_PEER.search(self.error or tail(self.last_output())))

    def update(self) -> list[str]:
        """Take in what the rank has reported since the last call. Returns its progress lines."""
        lines = []
        new = _read_from(self.events, self._read)
        whole = new[: new.rfind(b"\n") + 1]
        self._read += len(whole)
        for when, kind, value in map(json.loads, whole.splitlines()):
            if kind == "progress":
                self.progress = value
                lines.append(value)
            elif kind == "ended":
                self.status, self.ended = value, True
            else:
                self.failed_at = min(self.failed_at, when)
                if kind == "error":
                    self.error = self.error or value
                else:
                    self.status = value
        return lines

    def log_size(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def last_output(self) -> str:
        return _read_from(self.log, max(0, self.log_size() - _TAIL_BYTES)).decode(errors="replace")

    def stack(self) -> str:
        """The innermost frames of the main thread, which faulthandler prints last."""
        stacks = re.findall(r"^(?:Current thread|Thread|Stack) .*\n((?:  File .*\n)+)", self.last_output(), re.M)
        frames = [frame for frame in (stacks[-1] if stacks else "").splitlines() if not _OUR_FRAMES.search(frame)]
        return "".join(f"\n  {frame}" for frame in frames[:_STACK_FRAMES])


def _read_from(path: Path, offset: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset, os.SEEK_SET)
            return file.read()
    except FileNotFoundError:
        return b""


def first_failure(ranks: Sequence[Rank]) -> Rank:
    """The earliest, except that ranks which were stopped, or only lost a peer, come last: clocks and loads differ."""
    failed = [rank for rank in ranks if rank.failed]
    return min(failed, key=lambda rank: (rank.lost_a_peer(), rank.status == -signal.SIGTERM, rank.failed_at))


def cause_is_known(ranks: Sequence[Rank]) -> bool:
    """Whether a rank has failed for a reason of its own, and has said all that it will."""
    rank = first_failure(ranks)
    return (rank.ended or bool(rank.error)) and not rank.lost_a_peer()


def _name(rank: Rank, ranks: Sequence[Rank]) -> str:
    return f"rank {rank.number} of {len(ranks)}" if len(ranks) > 1 else "the process"


def _ending(status: int | None) -> str:
    if status is None or status >= 0:
        return f"exited with status {status}"
    known = {number.value: number.name for number in signal.Signals}
    hint = " (out of memory?)" if status == -signal.SIGKILL else ""
    return f"was killed by {known.get(-status, f'signal {-status}')}{hint}"


def describe_failure(ranks: Sequence[Rank]) -> str:
    rank = first_failure(ranks)
    output = rank.last_output()
    if rank.error:
        where = f"{_name(rank, ranks)}: " if len(ranks) > 1 else ""
        # A worker's own message says it all; an exception needs its traceback.
        _, found, traceback = output.rpartition(ERROR)[0].rpartition("Traceback (most recent call last):")
        unexpected = found and rank.error.partition(":")[0] in traceback
        return f"{where}{rank.error}\n  log: {rank.log}{tail(traceback) if unexpected else ''}"
    when = f" at {rank.progress}" if rank.progress else ""
    lines = tail(output.replace(PROGRESS, ""))
    return f"{_name(rank, ranks)} {_ending(rank.status)}{when}{_who_else(rank, ranks)}\n  log: {rank.log}{lines}"


def _who_else(first: Rank, ranks: Sequence[Rank]) -> str:
    """SIGTERM is also how the survivors are stopped when a process that cannot report is lost."""
    if first.status != -signal.SIGTERM or len(ranks) == 1:
        return ""
    silent = [f"rank {rank.number}" for rank in ranks if not rank.ended]
    return f", perhaps because {' or '.join(silent) or 'its launcher'} had ended without a report"


def describe_hang(ranks: Sequence[Rank], timeout: float) -> str:
    lines = [f"hung: no progress for {timeout:g} s (the case's `timeout`)"]
    for rank in ranks:
        if not rank.ended:
            when = f"at {rank.progress}" if rank.progress else "before its first progress line"
            where = f", innermost call first:{stack}" if (stack := rank.stack()) else tail(rank.last_output(), 5)
            lines.append(f"  {_name(rank, ranks)} was stuck {when}{where}\n  log: {rank.log}")
    return "\n".join(lines)
