"""Modules under the source's names, from where their parameters lie.

Two modules that hold the same parameters are compared whatever their values. A fused linear's output is split like its
weight; its input is not compared, since its gradient is a sum. Under foreign names, a module without parameters is also
paired by value, if its output equals exactly one output in the same module of the other side. A top-k is then paired
with the only one in the module around it, or in a module just inside it.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from alignment.dump.model import Tensor
from alignment.pairing.held import Entry, Part
from alignment.pairing.words import UNPAIRED, ancestors, are_tied, leaf, parent


class Modules:
    def __init__(self, entries: Sequence[Entry] = (), source: Mapping[str, Tensor] | None = None) -> None:
        self.renamed: dict[str, str] = {}  # also those that keep their names
        # For a linear whose output channels the source has otherwise: its weight's lines and parts.
        self.regrouped: dict[str, tuple[int, list[Part]]] = {}
        self.fused: set[str] = set()  # those of them that are not one module in the source
        self.holders = {module for entry in entries for module in ancestors(entry.name)}
        self._taken: set[str] = set()
        placed = [e for e in entries if e.parts and not are_tied(e.name, e.parts[0].source)]
        self.foreign = any(part.source != entry.name for entry in placed for part in entry.parts)
        self._find_fusions(placed, source or {})
        if self.foreign:
            self._match(placed)

    def name(self, name: str) -> str:
        """A module without a place of its own follows its parent. A later call keeps its `#2`."""
        if not self.foreign:
            return name
        module, mark, call = name.partition("#")
        return (self._path(module) or module) + mark + call

    def parameter(self, name: str) -> str:
        return ".".join(filter(None, (self._path(parent(name)), leaf(name))))

    def _path(self, module: str) -> str:
        if not module or not self.foreign or module in self.renamed:
            return self.renamed.get(module, module)
        path = self.parameter(module)
        return path + UNPAIRED if path in self._taken else path

    def _find_fusions(self, placed: Sequence[Entry], source: Mapping[str, Tensor]) -> None:
        sharers = collections.defaultdict(set)
        for entry in placed:
            for part in entry.parts:
                if part.ours:
                    sharers[part.source, part.plane].add(entry.name)
        for entry in (entry for entry in placed if leaf(entry.name) == "weight" and len(entry.shape) == 2):
            module, parts = parent(entry.name), entry.parts
            first = parts[0]
            if len(parts) > 1 or len(sharers[first.source, first.plane]) > 1:
                self.fused.add(module)
            elif not (
                first.ours and first.our_axis == 0 and len(first.ours) == source[first.source].shape[first.axis - 2]
            ):
                continue
            if all(part.ours and part.plane is None and leaf(part.source) == "weight" for part in parts):
                self.regrouped[module] = entry.shape[first.our_axis], parts
                self._taken.update(parent(part.source) for part in parts)

    def _match(self, placed: Sequence[Entry]) -> None:
        """Two modules are one where they hold the same parameters."""
        ours, theirs, torn, same = collections.defaultdict(set), collections.defaultdict(set), set(), set()
        for number, entry in enumerate(placed):
            homes = [set(ancestors(name)) for name in {part.source for part in entry.parts}]
            touched = set.union(*homes)
            torn |= touched - set.intersection(*homes)
            for module in touched:
                theirs[module].add(number)
            for module in filter(None, ancestors(entry.name)):
                ours[module].add(number)
            same |= touched.intersection(ancestors(entry.name))
        same -= self.fused | {""}
        chains: dict[frozenset[int], tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
        for side, (modules, skipped) in enumerate(((ours, self.fused | same), (theirs, torn | same))):
            for module in sorted(modules.keys() - skipped, key=len, reverse=True):
                chains[frozenset(modules[module])][side].append(module)
        self.renamed = {module: module for module in same}
        for chain in chains.values():
            self.renamed.update(_aligned(*chain))
        self._taken.update(self.renamed.values())
        # A module may hold one parameter more than its like, such as a router's bias.
        for entry in placed:
            module, target = parent(entry.name), parent(entry.parts[0].source)
            weights = leaf(entry.name) == leaf(entry.parts[0].source) == "weight"
            free = module and module not in self.renamed and module not in self.fused and target not in self._taken
            if weights and free and target and target not in torn and entry.parts[0].plane is None:
                self.renamed[module] = target
                self._taken.add(target)


def _aligned(ours: list[str], theirs: list[str]) -> Iterator[tuple[str, str]]:
    """Wrappers hold the same parameters as what they wrap. Both lists go from the innermost outwards."""
    while ours and theirs:
        steps = [["*" if leaf(name).isdecimal() else leaf(name) for name in chain] for chain in (ours, theirs)]
        if steps[0][0] != steps[1][0] and steps[0][0] in steps[1]:
            theirs = theirs[1:]
        elif steps[0][0] != steps[1][0] and steps[1][0] in steps[0]:
            ours = ours[1:]
        else:
            yield ours[0], theirs[0]
            ours, theirs = ours[1:], theirs[1:]
