"""What was paired with what, as records for `align show`."""

from __future__ import annotations

from typing import NamedTuple

from alignment.dump.keys import PARAMETER_KINDS
from alignment.dump.model import Dump
from alignment.pairing.renaming import ACTIVATIONS, rename
from alignment.pairing.resuming import line_up


class Match(NamedTuple):
    kind: str  # `weight` for a parameter
    name: str
    native: str
    paired_with: list[str]  # the framework's own names on the other side, or the checkpoint's name
    how: str


class Single(NamedTuple):
    dump: str
    kind: str
    name: str
    native: str


class Listing(NamedTuple):
    parameters: list[Match]
    taps: list[Match]
    unpaired: list[Single]


def _natives(dump: Dump) -> dict[tuple[str, str], str]:
    """Every parameter and activation, by kind and name."""
    natives: dict[tuple[str, str], str] = {}
    for key, tensor in dump.tensors.items():
        if key.kind in (*PARAMETER_KINDS, *ACTIVATIONS):
            natives.setdefault(
                ("weight" if key.kind in PARAMETER_KINDS else key.kind, key.name), tensor.native or key.name
            )
    return natives


def pairs_between(a: Dump, b: Dump) -> Listing:
    """How comparing would pair the tensors of `b` with those of `a`."""
    a, b = line_up(a, b)
    found, theirs, listing, taken = rename(a, b).pairs, _natives(a), Listing([], [], []), set()
    for (kind, name), native in _natives(b).items():
        names, how = found.get((kind, name), ([name], "by name"))
        partners = [(kind, each) for each in names if (kind, each) in theirs]
        taken.update(partners)
        if kind == "weight" and how == "by name":
            how = b.parameters.get(name, {}).get("paired", "").replace("unpaired", "") or how
        if partners:
            match = Match(kind, name, native, list(dict.fromkeys(theirs[each] for each in partners)), how)
            (listing.parameters if kind == "weight" else listing.taps).append(match)
        if len(partners) < len(names):
            listing.unpaired.append(Single(str(b.path), kind, name, native))
    listing.unpaired.extend(Single(str(a.path), *tap, native) for tap, native in theirs.items() if tap not in taken)
    return listing


def recorded_pairs(dump: Dump) -> Listing:
    """How the trainer itself placed its parameters, in a checkpoint or in the run that it was isolated against."""
    natives, listing = _natives(dump), Listing([], [], [])
    for name, facts in dump.parameters.items():
        native, how = natives.get(("weight", name), name), facts.get("paired", "")
        if how == "unpaired":
            listing.unpaired.append(Single(str(dump.path), "weight", name, native))
        elif how:
            listing.parameters.append(Match("weight", name, native, [name], how))
    return listing
