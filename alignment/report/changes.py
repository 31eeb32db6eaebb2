"""What produced a result, as flat facts, and which of them differ between two results."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

from alignment.report.wording import plain
from alignment.result import Result, Side

Facts = dict[str, dict[str, str]]  # kind -> name -> value
KINDS = ("override", "commit", "version", "variable", "setup")  # the likeliest culprit first


class Change(BaseModel):
    kind: str
    name: str
    before: str | None
    after: str | None


def _overrides(rerun: str) -> dict[str, str]:
    try:
        words = shlex.split(rerun)
    except ValueError:
        return {"command": rerun}
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--set=") else [word])]
    settings = (setting.partition("=") for flag, setting in pairwise(words) if flag == "--set")
    return {key: value for key, _, value in settings}


def _side_facts(side: Side) -> Iterator[tuple[str, str, Any]]:
    packages = side.info.get("packages")
    for name, package in packages.items() if isinstance(packages, dict) else ():
        yield "version", name, package.get("version") if isinstance(package, dict) else package
    yield "version", "python", side.info.get("python_version")
    for name, value in side.environment.items():
        yield "variable", name, value
    for name in ("backend", "device", "parallel"):
        yield "setup", name, getattr(side, name) or None
    for name in ("machine", "device_name", "threads"):
        yield "setup", name, side.info.get(name)
    # One fact for each item, or a change to one of thirty patches would have to be found by eye.
    patches, determinism = side.info.get("patches"), side.info.get("determinism")
    for patch in patches if isinstance(patches, list) else ():
        yield "setup", f"patch {patch}", "applied"
    for name, value in determinism.items() if isinstance(determinism, dict) else ():
        yield "setup", name, value


def _facts(result: Result) -> Iterator[tuple[str, str, Any]]:
    for key, value in _overrides(result.rerun).items():
        yield "override", key, value
    for label, side in result.sides.items():
        for kind, name, value in _side_facts(side):
            yield kind, f"{label}/{name}", value
    for name, source in result.gate_state.sources.items():
        yield "version", name, source.version
        yield "commit", f"{name} checked out", source.checked_out_commit
        yield "commit", f"{name} requested", source.requested_commit
        yield "commit", f"{name} wheel sha256", source.wheel_sha256
    yield "setup", "precision", result.precision or None
    yield "setup", "gate", result.gate if result.sides else None


def facts_of(result: Result) -> Facts:
    facts: Facts = {}
    for kind, name, value in _facts(result):
        if value is not None:
            facts.setdefault(kind, {})[name] = plain(value)
    return facts


def _meaning(name: str, value: str | None) -> object:
    """Releases list different kinds of parallelism, so a layout is only those that are in use."""
    if value is None or not name.endswith("/parallel"):
        return value
    return {part for part in value.split(", ") if not part.endswith(("=1", "=false"))}


def changes_between(before: Facts, after: Facts, *, crashed: bool = False) -> list[Change]:
    """If either run `crashed`, what it never got to record is unknown, not unset. Its overrides are still known."""
    changes = []
    for kind in KINDS:
        old, new = before.get(kind, {}), after.get(kind, {})
        names = sorted(old.keys() & new.keys() if crashed and kind != "override" else old.keys() | new.keys())
        changes += [
            Change(kind=kind, name=name, before=old.get(name), after=new.get(name))
            for name in names
            if _meaning(name, old.get(name)) != _meaning(name, new.get(name))
        ]
    return changes
