"""Parameters that one side lacks or does not train. Only the dumps' tables of parameters can prove either."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.model import Dump

UNPAIRED, FROZEN = "unpaired", "frozen"


def with_role(dump: Dump, *roles: str) -> list[str]:
    return [name for name, about in dump.parameters.items() if about.get("role") in roles]


def why_absent(key: Key, holder: Dump, lacking: Dump) -> str:
    """The problem of a row whose tensor only `holder` has; empty where it may just not have been captured."""
    if key.kind not in PARAMETER_KINDS or key.name not in holder.parameters or not lacking.parameters:
        return ""
    if key.name not in lacking.parameters:
        return UNPAIRED
    return FROZEN if key.kind == "grad" and lacking.parameters[key.name].get("role") in ("frozen", "buffer") else ""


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
