"""One model's parameters, modules and taps under the names and layouts of a source. See docs/pairing.md."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from alignment.dump.keys import Key
from alignment.dump.model import Dump, Shape, Tensor
from alignment.pairing.held import Claims, Entry, Held, Placed, Unit, units_of
from alignment.pairing.modules import Modules
from alignment.pairing.pieces import output_sites, parameter_sites, then
from alignment.pairing.placing import entries_of, place_the_rest
from alignment.pairing.reconcile import BY_NAME
from alignment.pairing.sites import Site
from alignment.pairing.taps import TOP_K, Native, Taps
from alignment.pairing.words import UNPAIRED, ancestors, parent

__all__ = ["Held", "Pairer", "Placed"]


class Pairer:
    def __init__(self, source: Mapping[str, Tensor], reference: Dump | None = None) -> None:
        """`source` is a checkpoint, or the first weights of `reference`."""
        self._source, self.of_checkpoint = source, reference is None
        self._taps = Taps(reference) if reference else None
        self._entries: list[Entry] = []
        self._modules = Modules()

    def place(self, held: Sequence[Held]) -> list[Placed]:
        """Call it once for each model chunk, before any activation."""
        entries = entries_of(held, self._source)
        new = [entry for each in entries for entry in each]
        if not all(entry.stands for entry in new):
            place_the_rest(new, self._entries, self._source)
        self._entries += new
        self._modules = Modules(self._entries, self._source)
        claims = Claims(units_of(self._entries))
        placed = [
            Placed([site for entry in each for site in self._parameter_sites(entry, claims)], self._how(each))
            for each in entries
        ]
        for entry in new:
            entry.stands = True  # a later chunk does not move it
        return placed

    def name(self, name: str) -> str:
        """The name of a module, a tap or a loss term."""
        return self._modules.name(name)

    def sites(self, key: Key, site: Site, read: Callable[[], np.ndarray], shape: Shape | None = None) -> list[Site]:
        """The sites of an activation and of its gradient.

        `read` gives the native values. Given their `shape`, it is called only where names and shapes leave a doubt.
        """
        modules, (module, mark, call) = self._modules, site.name.partition("#")
        owner, consumer = (name and self.name(name) for name in (site.owner, site.consumer))
        renamed = replace(site, name=self.name(site.name), owner=owner, consumer=consumer)
        found = [renamed]
        if key.kind == "output" and module in modules.regrouped:
            width, parts = modules.regrouped[module]
            found = [
                each
                for part in parts
                for each in output_sites(
                    renamed, parent(part.source) + mark + call, width, part, self._source[part.source].shape[part.axis]
                )
            ]
        elif key.kind == "input" and module in modules.fused and module in modules.regrouped:
            found = []  # its gradient is the sum of the members', or one term of that
        if self._taps:
            read = functools.cache(read)
            native = Native(lambda: read().shape if shape is None else shape, read)
            home = next((each for each in ancestors(module) if each in modules.holders), "")
            foreign = modules.foreign and (not home or self.name(home) != home)
            search = foreign and (key.kind in TOP_K or module not in modules.holders)
            found = [
                self._taps.site(key, each, native, discovered=each.name != site.name, search=search) for each in found
            ]
        return found

    def how(self, kind: str, name: str) -> str:
        """In a few words, how a tap that `sites` has seen got its name and axes."""
        module, renamed = name.partition("#")[0], self.name(name)
        found = self._taps.how(kind, renamed) if self._taps else ""
        if found.startswith("by "):
            return found
        if kind == "output" and module in self._modules.regrouped:
            return "with its weight's rows"
        own = "by its parameters" if module in self._modules.renamed else "with its parent"
        return ", ".join(filter(None, (BY_NAME if renamed == name else own, found)))

    def _parameter_sites(self, entry: Entry, claims: Claims) -> Iterator[Site]:
        if entry.held.fixed or (entry.fits and all(unit.parts == unit.named for unit in entry.units)):
            yield entry.site
            return
        for unit in entry.units:
            for part in unit.parts:
                yield from parameter_sites(unit, part, self._source[part.source].shape)
            if not unit.parts:
                yield self._unpaired(unit, claims)

    def _unpaired(self, unit: Unit, claims: Claims) -> Site:
        """It stays in its module, under a name that the source does not have."""
        site, name = unit.entry.site, self._modules.parameter(unit.entry.name)
        if unit.plane is not None:
            alone = functools.partial(replace, splits=(), box=None)
            return then(site, f"{name}.{unit.numbers[-1]}{UNPAIRED}", alone, operator.itemgetter(unit.plane))
        return replace(site, name=name + UNPAIRED if name in claims else name)

    def _how(self, entries: Sequence[Entry]) -> str:
        units = units_of(entries)
        words = dict.fromkeys(unit.how or "unpaired" for unit in units)
        for unit in (unit for unit in units if unit.parts != unit.named):
            for part in unit.parts:
                shape = self._source[part.source].shape
                lines = (1, 1, *shape)[part.axis - 2]
                facts = {
                    "transposed": part.transposed,
                    "unstacked": unit.plane is not None and part.plane is None,
                    "stacked": unit.plane is None and part.plane is not None,
                    "split": len(unit.parts) > 1,
                    "a piece": part.theirs is not None and len(part.theirs) < lines,
                    "reordered": len(unit.parts) == 1 and part.theirs is not None and len(part.theirs) == lines,
                }
                words.update(dict.fromkeys(word for word, holds in facts.items() if holds))
        return ", ".join(words) or "unpaired"
