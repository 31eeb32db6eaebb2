"""Giving a finished dump the names and layouts of another dump, by the same rules as inside a trainer."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.model import Dump, Tensor
from alignment.pairing.moved import Member, Mover
from alignment.pairing.pairer import Held, Pairer, Placed
from alignment.pairing.sites import Site
from alignment.pairing.words import UNPAIRED

ACTIVATIONS = ("input", "output", "scores", "choice")
FORWARD_OF = {"input_grad": "input", "output_grad": "output"}
BY_NAME_MAP = "by the name map"  # what a table of parameters says of one that the user has named


@dataclass
class Renamed:
    dump: Dump
    # By the kind and name in the dump as it was: its new names, and how it got them. Absent: by name.
    pairs: dict[tuple[str, str], tuple[list[str], str]] = field(default_factory=dict)


def rename(a: Dump, b: Dump) -> Renamed:
    """`b` under the names of `a`. Tensors that only change their names keep their digests."""
    source, weights = _first_weights(a, b)
    if not weights or not all(each.has_values for each in (*source.values(), *weights.values())):
        return Renamed(_by_name_alone(a, b))
    if (a.info.get("isolated") or b.info.get("isolated")) and source.keys() & weights.keys():
        return Renamed(b)  # the trainer has paired it, and knew more
    settled = all(name in source and (_is_fixed(a, b, name) or _same(source[name], t)) for name, t in weights.items())
    if settled and all(a.tensors.get(key, tensor).shape == tensor.shape for key, tensor in b.tensors.items()):
        return Renamed(b)
    pairer = Pairer(source, a)
    held = [
        _held(b, each, fixed=settled or (name in source and _is_fixed(a, b, name))) for name, each in weights.items()
    ]
    return _Renaming(b, pairer, dict(zip(weights, pairer.place(held), strict=True))).result()


def _by_name_alone(a: Dump, b: Dump) -> Dump:
    ours, theirs = ({key.name for key in dump.tensors if key.kind in PARAMETER_KINDS} for dump in (a, b))
    if not (ours - theirs and theirs - ours):
        return b
    why = "the parameters' names differ, and pairing them by value needs both sides' weights of one step, as values"
    return noted(b, why)


def noted(dump: Dump, note: str) -> Dump:
    notes = dump.info.get("notes")
    return replace(dump, info=dump.info | {"notes": [*(notes if isinstance(notes, list) else ()), note]})


def _first_weights(a: Dump, b: Dump) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    ours, theirs = ({key.step for key in dump.tensors if key.kind == "weight"} for dump in (a, b))
    step = min(ours & theirs, default=None)
    first, second = (
        {key.name: tensor for key, tensor in dump.tensors.items() if key.kind == "weight" and key.step == step}
        for dump in (a, b)
    )
    return first, second


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.digests is not None and a.digests == b.digests


def _is_fixed(a: Dump, b: Dump, name: str) -> bool:
    """Whether a name map gave the name, or both trainers took it from a checkpoint. A difference is then a fault."""
    hows = [dump.parameters.get(name, {}).get("paired") for dump in (a, b)]
    loaded = all(dump.info["backend"] != "capture" or dump.info.get("placed_by_checkpoint") for dump in (a, b))
    return hows[1] == BY_NAME_MAP or (loaded and "unpaired" not in hows)


def _held(dump: Dump, weight: Tensor, *, fixed: bool) -> Held:
    name = weight.key.name
    # After a step, the sides' weights agree only in their leading bits.
    dtype = "bfloat16" if weight.key.step > 1 or dump.info.get("resumed_after") else weight.dtype
    oriented = bool(dump.parameters.get(name, {}).get("oriented"))
    return Held(weight.native, dtype, weight.shape, weight.read, [Site(name, weight.native)], fixed, oriented)


class _Renaming:
    def __init__(self, dump: Dump, pairer: Pairer, placed: Mapping[str, Placed]) -> None:
        self._dump, self._pairer, self._placed = dump, pairer, placed
        self._taps: dict[Key, list[Site]] = {}
        self._pairs = {("weight", name): (_names(each.sites), each.how) for name, each in placed.items()}

    def result(self) -> Renamed:
        dump = self._dump
        tensors, saved = self._moved(dump.tensors), self._moved(dump.saved)
        settings = {self._pairer.name(module): values for module, values in dump.settings.items()}
        renamed = replace(dump, tensors=tensors, saved=saved, settings=settings, parameters=self._table())
        return Renamed(renamed, self._pairs)

    def _moved(self, given: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        name, mover = self._pairer.name, Mover()
        members: dict[Key, list[Member]] = collections.defaultdict(list)
        for key, tensor in given.items():
            for site in self._sites(key, tensor):
                members[key._replace(name=site.name)].append((tensor, site.layout))
        tensors = {}
        for key, each in members.items():
            if whole := mover.tensor(key, each):
                tensors[key] = whole
                continue
            for tensor, _ in each:  # a piece is missing, so the others are compared with nothing
                apart = tensor.key._replace(name=name(tensor.key.name).removesuffix(UNPAIRED) + UNPAIRED)
                tensors[apart] = replace(tensor, key=apart, native=tensor.native or tensor.key.name)
                if tensor.key[2:] in self._pairs:
                    self._pairs[tensor.key[2:]] = [apart.name], "unpaired"
        for key, tensor in tensors.items():
            if tensor.owner and name(tensor.owner) != tensor.owner:
                tensors[key] = replace(tensor, owner=name(tensor.owner))
        return tensors

    def _sites(self, key: Key, tensor: Tensor) -> list[Site]:
        if key.kind in PARAMETER_KINDS and key.name in self._placed:
            return self._placed[key.name].sites
        own = [Site(key.name if key.kind == "batch" else self._pairer.name(key.name))]
        if key.kind in FORWARD_OF:
            return self._taps.get(key._replace(kind=FORWARD_OF[key.kind]), own)
        if key.kind not in ACTIVATIONS or not tensor.has_values:
            return own
        sites = self._taps[key] = self._pairer.sites(key, Site(key.name), tensor.read, tensor.shape) or own
        if key[2:] not in self._pairs:
            self._pairs[key[2:]] = _names(sites), self._pairer.how(key.kind, key.name)
        return sites

    def _table(self) -> dict[str, dict[str, str]]:
        table: dict[str, dict[str, str]] = {}
        for name, facts in self._dump.parameters.items():
            names, how = self._pairs.get(("weight", name), ([self._pairer.name(name)], ""))
            table |= dict.fromkeys(
                names, facts if names == [name] and how in ("", "by name") else facts | {"paired": how}
            )
        return table


def _names(sites: list[Site]) -> list[str]:
    return list(dict.fromkeys(site.name for site in sites))
