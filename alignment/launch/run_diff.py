"""How the environments of two finished runs differ, from what their results recorded."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from alignment.errors import AlignError
from alignment.launch.agents.redact import Redactor
from alignment.result import RESULT_FILE, Result, Side


class Difference(NamedTuple):
    side: str
    name: str
    a: str | None  # None: not set, or not imported
    b: str | None


def diff_runs(a: Path, b: Path) -> list[Difference]:
    first, second = _sides(a), _sides(b)
    # Sides of the same name belong together; without any, the references do, and then the others.
    pairs = [(name, name) for name in first if name in second]
    if len(pairs) < len(first):
        pairs += zip((n for n in first if n not in second), (n for n in second if n not in first), strict=False)
    differences = []
    for name_a, name_b in pairs:
        facts_a, facts_b = _facts(first[name_a]), _facts(second[name_b])
        label = name_a if name_a == name_b else f"{name_a}/{name_b}"
        differences += [
            Difference(label, name, facts_a.get(name), facts_b.get(name))
            for name in dict.fromkeys([*facts_a, *facts_b])
            if facts_a.get(name) != facts_b.get(name)
        ]
    return differences


def _sides(path: Path) -> dict[str, Side]:
    directory = path.parent if path.name == RESULT_FILE else path
    sides = Result.load(directory, rows=False).sides
    if not sides or not all(side.environment for side in sides.values()):
        raise AlignError(f"{directory / RESULT_FILE}: records no environment; it is not from a run that started")
    return sides


def _facts(side: Side) -> dict[str, str]:
    facts = {"backend": side.backend, "device": side.device}
    facts |= {key: str(side.info[key]) for key in ("align", "python", "python_version", "machine") if key in side.info}
    packages = side.info.get("packages")
    for name, package in packages.items() if isinstance(packages, dict) else ():
        facts |= {f"{name} {key}": str(value) for key, value in package.items()} if isinstance(package, dict) else {}
    redact = Redactor()
    return facts | {name: redact.variable(name, value) for name, value in side.environment.items()}
