"""Parameters that one side lacks or does not train. Only the dumps' tables of parameters can prove either."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.model import Dump

UNPAIRED, FROZEN = "unpaired", "frozen"
ONE_RANKS = re.compile(r"rank\d+\.")  # starts the names of a dump that keeps each rank's pieces apart


def with_role(dump: Dump, *roles: str) -> list[str]:
    return [name for name, about in dump.parameters.items() if about.get("role") in roles]


def is_buffer(name: str, *dumps: Dump) -> bool:
    """Whether no optimizer changes it. One library's buffer may be another's frozen parameter."""
    roles = {dump.parameters.get(name, {}).get("role") for dump in dumps}
    return "buffer" in roles and "trained" not in roles


def proven_absent(holder: Dump, lacking: Dump) -> dict[Key, str]:
    """Why each tensor that only `holder` has is absent on the other side, where the dumps prove the reason."""
    if not holder.parameters.keys() & lacking.parameters.keys():
        return {}
    problems = dict.fromkeys(frozen_modules(holder, lacking), FROZEN)
    if _are_paired(holder, lacking):
        problems |= dict.fromkeys(lacked_modules(holder, lacking), UNPAIRED)
    return {
        key: problem
        for key in (holder.tensors if problems else ())
        if (problem := problems.get(key.name)) and key not in lacking.tensors
        if key.kind == "grad" or (problem == UNPAIRED and key.kind in PARAMETER_KINDS)
    }


def _are_paired(a: Dump, b: Dump) -> bool:
    """Whether the pairing is complete, so that a name without a partner is really absent on the other side.

    Unpaired names on both sides may be one parameter, unless their values were captured.
    """
    left = [{name for name in x.parameters if name not in y.parameters} for x, y in ((a, b), (b, a))]
    if any(ONE_RANKS.match(name) for names in left for name in names):
        return False  # some of the ranks were not captured
    weights = (
        {key.name for key, each in d.tensors.items() if key.kind == "weight" and each.has_values} for d in (a, b)
    )
    return not all(left) or all(names & seen for names, seen in zip(left, weights, strict=True))


def modules_of(names: Iterable[str], others: Collection[str]) -> dict[str, str]:
    """For each name, the outermost module around it that holds none of `others`, or else the name itself."""
    taken = {module for name in others for module in _path(name)}
    return {name: next((module for module in _path(name) if module not in taken), name) for name in names}


def _path(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def lacked_modules(holder: Dump, lacking: Dump) -> dict[str, str]:
    """For each parameter that only `holder` has, the module that the other side lacks."""
    return modules_of((name for name in holder.parameters if name not in lacking.parameters), lacking.parameters)


def frozen_modules(holder: Dump, lacking: Dump) -> dict[str, str]:
    """For each parameter that only `holder` trains, the module of which the other side trains nothing."""
    still = set(with_role(lacking, "frozen", "buffer"))
    return modules_of((name for name in with_role(holder, "trained") if name in still), with_role(lacking, "trained"))
