"""A title for each run that tells it from the other runs of its case."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence

from alignment.report.history import Entry


def _options(command: str) -> list[str]:
    """The words of a command, with each flag joined to its value."""
    try:
        words = shlex.split(command)
    except ValueError:  # a stored result may have been edited
        return [command]
    options: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        if before.startswith("--") and "=" not in before and not word.startswith("--"):
            options[-1] = word if before == "--set" else f"{before} {word}"
        else:
            options.append(word)
    return options


def variants(runs: Sequence[Entry]) -> dict[str, str]:
    """By each run's id: what its command has and another of its case lacks. Equal commands get their folders."""
    options = {run.id: _options(run.rerun) for run in runs}
    found = {}
    for run in runs:
        others = (options[other.id] for other in runs if other.case == run.case and other.rerun)
        shared = set(options[run.id]).intersection(*others)
        found[run.id] = ", ".join(option for option in options[run.id] if option not in shared)
    uses = Counter((run.case, found[run.id]) for run in runs)
    for run in runs:
        if uses[run.case, found[run.id]] > 1:
            found[run.id] = ", ".join(filter(None, (found[run.id], run.directory or run.started)))
    return found
