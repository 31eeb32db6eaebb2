"""Pairing activations with those of the first side: which tensor is which, and in what order its axes are."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from alignment.dump.dtypes import roundoff
from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.model import Dump, Shape
from alignment.pairing.axes import Axes, candidates, closest
from alignment.pairing.pieces import then
from alignment.pairing.sites import Site
from alignment.pairing.words import UNPAIRED, ancestors, parent

TOP_K = ("scores", "choice")
_RELATED = 0.7  # a fault leaves a tensor closer than this to its like, and wrong axes do not


class _Decision(NamedTuple):
    name: str
    axes: Axes | None = None
    how: str = ""


class Native(NamedTuple):
    """A tap's tensor in the layout of the framework."""

    shape: Callable[[], Shape]
    read: Callable[[], np.ndarray]


class Taps:
    def __init__(self, reference: Dump) -> None:
        self._tensors = reference.tensors
        self._names = {key[2:] for key in self._tensors}
        self._holders = {m for key in self._tensors if key.kind in PARAMETER_KINDS for m in ancestors(key.name)}
        self._outputs = collections.defaultdict(list)
        for name in sorted(name for kind, name in self._names if kind == "output"):
            self._outputs[self._home(name)].append(name)
        self._decisions: dict[tuple[str, str], _Decision] = {}
        self._taken: set[tuple[str, str]] = set()  # by taps of other names
        self._learned: dict[tuple[Shape, Shape], Axes] = {}

    def how(self, kind: str, name: str) -> str:
        return self._decisions[kind, name].how if (kind, name) in self._decisions else ""

    def site(self, key: Key, site: Site, native: Native, *, discovered: bool, search: bool) -> Site:
        """`discovered` says that the site's name is not its own, and `search` that values may give it another."""
        decision = self._decisions.get((key.kind, site.name))
        if decision is None:
            decision = self._decide(key._replace(name=site.name), site, native, discovered=discovered, search=search)
            if decision is None:  # the reference has this tap, but not in this microbatch
                return site
            self._decisions[key.kind, site.name] = decision
        theirs = self._tensors.get(key._replace(name=decision.name))
        if decision.axes is None or theirs is None:
            return site if decision.name == site.name else replace(site, name=decision.name)
        select = functools.partial(_arranged, decision.axes, theirs.shape, bool(site.layout.channels))
        return then(site, decision.name, functools.partial(replace, sequence_axes=theirs.sequence_axes), select)

    def _home(self, name: str) -> str:
        return next((module for module in ancestors(name) if module in self._holders), "")

    def _decide(self, key: Key, site: Site, native: Native, *, discovered: bool, search: bool) -> _Decision | None:
        if key[2:] in self._taken:
            return _Decision(key.name + UNPAIRED)
        if search and key.kind in TOP_K and key[2:] not in self._names and (name := self._top_k_beside(key)):
            if found := self._decide(key._replace(name=name), site, native, discovered=True, search=False):
                self._taken.add((key.kind, name))
            return found and found._replace(how=", ".join(filter(None, ("by its place", found.how))))
        theirs = self._tensors.get(key)
        if theirs is None and key[2:] in self._names:
            return None
        if theirs is None and not (search and key.kind == "output"):
            return _Decision(key.name)
        shape = np.shape(site.layout.select(np.broadcast_to(False, native.shape())))
        channels = site.layout.channels
        if site.layout.tokens or replace(site.layout, channels=None).place(shape) or not math.prod(shape):
            return _Decision(key.name)  # a rank's share lies where its stack says
        read = functools.cache(lambda: np.asarray(site.layout.select(native.read())))
        if theirs is None:
            return self._by_value(key, shape, read)
        if not theirs.has_values or (shape == theirs.shape and not discovered):
            return _Decision(key.name)
        box = [slice(0, size) for size in theirs.shape]
        if channels:  # one member of a linear that the reference keeps fused
            if theirs.shape[-1:] != channels[1:]:
                return _Decision(key.name)
            box[-1] = slice(channels[0], channels[0] + shape[-1])
        keep_last = bool(channels) or key.kind in TOP_K
        sizes = tuple(axis.stop - axis.start for axis in box)
        options = list(candidates(shape, sizes, keep_last=keep_last))
        axes = options[0] if options else None
        if len(options) > 1:
            ours = np.sort(read(), axis=-1) if key.kind == "choice" else read()
            axes = self._choose(ours, theirs.read(tuple(box)), options)
        return _Decision(key.name, *_needed(axes, shape, sizes))

    def _top_k_beside(self, key: Key) -> str | None:
        """One model takes its top-k in the router, and another in the module around it."""
        near = [
            name
            for kind, name in self._names
            if kind == key.kind and (parent(name) == key.name or name == parent(key.name))
        ]
        free = len(near) == 1 and (key.kind, near[0]) not in self._taken | self._decisions.keys()
        return near[0] if free else None

    def _choose(self, ours: np.ndarray, theirs: np.ndarray, options: list[Axes]) -> Axes:
        """If a fault has changed the values, follow an earlier tensor of these shapes, or else the shapes alone."""
        best, far = closest(ours, theirs, options)
        if far < _RELATED:
            self._learned[ours.shape, theirs.shape] = best
        learned = self._learned.get((ours.shape, theirs.shape))
        return learned if learned and learned in options else options[0]

    def _by_value(self, key: Key, shape: Shape, read: Callable[[], np.ndarray]) -> _Decision:
        """An output that equals exactly one in the same module of the reference, which no parameter has named."""
        home, found = self._home(key.name), []
        for name in (*self._outputs[home], *[home] * bool(home)):
            theirs = self._tensors.get(key._replace(name=name))
            if theirs and theirs.has_values and (options := list(candidates(shape, theirs.shape))):
                axes, far = closest(read(), theirs.read(), options)
                if far <= max(1e-4, 8 * roundoff(theirs.dtype)):
                    found.append((name, _needed(axes, shape, theirs.shape)))
        if len(found) == 1:
            name, (needed, how) = found[0]
            named = ("output", name) in self._decisions or name.partition("#")[0] in self._holders
            if not named and ("output", name) not in self._taken:
                self._taken.add(("output", name))
                return _Decision(name, needed, ", ".join(filter(None, ("by value", how))))
        return _Decision(key.name)


def _needed(axes: Axes | None, ours: Shape, theirs: Shape) -> tuple[Axes | None, str]:
    if axes is None or (ours == theirs and axes.order == tuple(range(len(ours)))):
        return None, ""
    return axes, f"axes {list(ours)} as {list(theirs)}"


def _arranged(axes: Axes, theirs: Shape, is_member: bool, array: np.ndarray) -> np.ndarray:
    theirs = (*theirs[:-1], array.shape[-1]) if is_member else theirs
    return axes.apply(theirs, array) if axes.fits(tuple(array.shape), theirs) else array
