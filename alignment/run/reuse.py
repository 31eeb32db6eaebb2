"""Reusing a dump when nothing that determines it has changed.

That is the job, the checkpoint and batches (by content), the interpreter, the executor, every environment variable, the
machine, the size and time of every Python file and shared library that the worker loaded, and the contents of the
folders on its import path. The dump is hashed again first. A side is never reused in a container, across Slurm nodes,
or without `deterministic_mode`. The index of dumps is in $XDG_CACHE_HOME/align/reuse.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import platform
import re
import shutil
from pathlib import Path

import xxhash

from alignment import locations
from alignment.dump import layout
from alignment.dump.digest import digest_of_files
from alignment.dump.reader import open_dump
from alignment.errors import AlignError
from alignment.files import read_json_object, write_atomic
from alignment.folders.earlier import EARLIER
from alignment.launch.prepare import PreparedSide
from alignment.spec.backends import BACKENDS
from alignment.spec.job import Job
from alignment.worker.code_state import code_file

# Variables that differ between two otherwise equal invocations. Every other one is taken to matter.
_VOLATILE = re.compile(r"_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|PYTEST_\w+")


def reusable(job: Job, side: PreparedSide) -> bool:
    """A patch or a command is arbitrary code, and a recipe may name some. That may read anything."""
    arbitrary = job.patch or not job.backend or BACKENDS[job.backend].workflow
    return not (arbitrary or not job.deterministic_mode or side.container or side.hosts)


def reuse_key(job: Job, side: PreparedSide, inputs: str) -> str:
    reference = job.isolate and digest_of_files(
        [*sorted(Path(job.isolate).glob("rank*.index.jsonl")), *map(Path, filter(None, [job.one_sided]))]
    )
    placeless = dataclasses.replace(job, run="", checkpoint="", batches="", out="", one_sided="", isolate=reference)
    inherited = {name: value for name, value in os.environ.items() if not _VOLATILE.fullmatch(name)}
    # Not the recorded values: in those, any two that look secret are alike.
    settings = side.environment.relevant().items()
    given = {name: each.value and each.value.replace(str(side.run_dir), "$RUN_DIR") for name, each in settings}
    facts = [placeless.to_file(), str(side.python), side.executor, given, inherited, platform.uname()[:5]]
    digest = xxhash.xxh3_128_hexdigest(json.dumps([*facts, str(locations.PACKAGE)], sort_keys=True).encode())
    return f"{digest}/{inputs}"


def ran_before(job: Job, side: PreparedSide) -> bool:
    """Whether there may be a dump to reuse, as far as can be told before the job's inputs are written."""
    return reusable(job, side) and _entry(reuse_key(job, side, "any")).parent.is_dir()


def _entry(key: str) -> Path:
    return locations.cache() / "reuse" / f"{key}.json"


def code_state(dump: Path, ranks: int, written_at: Path | None = None) -> tuple[str, int]:
    """A digest of the state of the code that wrote `dump`, and when any of it last changed."""
    lists = [read_json_object(code_file(dump, rank)) for rank in range(ranks)]
    state, changed = xxhash.xxh3_128(), 0
    for name in sorted({file for listed in lists for file in listed["files"]}):
        with contextlib.suppress(OSError):
            stat = os.stat(name)  # noqa: PTH116 (thousands, and Path takes four times as long)
            state.update(os.fsencode(f"{name} {stat.st_size} {stat.st_mtime_ns} {stat.st_ino}"))
            changed = max(changed, stat.st_mtime_ns)
    for name in sorted({folder for listed in lists for folder in listed["folders"]}):
        with contextlib.suppress(OSError):
            if not Path(name).is_relative_to((written_at or dump).parent.parent):
                state.update(os.fsencode(" ".join(sorted(path.name for path in Path(name).iterdir()))))
    return state.hexdigest(), changed


def remember(key: str, job: Job, started_ns: int) -> None:
    """Record where a finished dump is, unless its code was edited during the run. A failure to record it is ignored."""
    dump = Path(job.out)
    with contextlib.suppress(AlignError):
        code, changed = code_state(dump, job.parallel.world_size)
        if changed < started_ns:
            write_atomic(_entry(key), json.dumps({"dump": job.out, "run": job.run, "code": code}))


def recall(key: str, job: Job) -> Path | None:
    """Link an earlier dump, with its logs, into the job's place, and say where it came from."""
    target = Path(job.out)
    try:
        entry = read_json_object(_entry(key))
        source = _find(Path(entry["dump"]), entry["run"])
        if not source or code_state(source, job.parallel.world_size, Path(entry["dump"]))[0] != entry["code"]:
            return None
        shutil.copytree(source, target, copy_function=_link_or_copy)
        open_dump(target, verify=True)
        for path in source.parent.glob("*.rank*.json"):
            shutil.copy2(path, target.parent)
        shutil.copytree(source.parent / "logs", target.parent / "logs", symlinks=True, dirs_exist_ok=True)
    except (AlignError, OSError, KeyError):
        shutil.rmtree(target, ignore_errors=True)
        return None
    return source.parent.parent


def _find(dump: Path, run: str) -> Path | None:
    """Where it was written, or where a later run with the same `--out` has set it aside."""
    moved = sorted(dump.parent.parent.glob(f"{EARLIER}/*/{dump.parent.name}/{dump.name}"), reverse=True)
    for path in (dump, *moved):
        with contextlib.suppress(AlignError):
            if read_json_object(path / layout.manifest_name(0)).get("run") == run:
                return path
    return None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
