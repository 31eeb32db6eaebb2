"""The order in which the rules place a rank's parameters in the source.

A parameter that has the source's name, shape and values stays as it is. Any other is looked up by value, in the
narrower of the two dtypes and at most in float32. That finds other names, transposes, shards, stacked experts, and
weights that either side fuses: concatenated, by head group or interleaved. A bias follows its weight.

- Where values say nothing (norm weights of 1, zero biases, LoRA adapters), it is placed by its name within its module,
  then by equal layer numbers, by like words, and last by order.
- Where a fault has changed its values, it is placed like the others of its name, or by a shape that only one tensor has
  left.
- Where all parameters of one name share a transpose or an order of rows, that is a convention, unless the framework or
  a name map says how the matrix is stored.
- Where names and values disagree in another way, the name counts, so that the comparison gives a `load` finding.
  Swapped keys and values are such a case under equal names.

A parameter that stays unpaired keeps its own name within its module, with `~unpaired` added if another has taken that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from alignment.dump.model import Tensor
from alignment.pairing import leftovers, reconcile
from alignment.pairing.equality import is_flat, is_readable, sample_agrees
from alignment.pairing.held import Claims, Entry, Held, units_of
from alignment.pairing.modules import Modules
from alignment.pairing.reconcile import BY_NAME, BY_VALUE
from alignment.pairing.search import Search
from alignment.pairing.sites import Site


def entries_of(held: Sequence[Held], source: Mapping[str, Tensor]) -> list[list[Entry]]:
    """Each site, placed already where the source has its name, its shape and its values."""
    read = functools.lru_cache(maxsize=1)(lambda number: held[number].read())  # one tensor in memory at a time
    return [
        [_entry(each, site, functools.partial(read, number), source) for site in each.sites]
        for number, each in enumerate(held)
    ]


def _entry(held: Held, site: Site, read: Callable[[], np.ndarray], source: Mapping[str, Tensor]) -> Entry:
    values = np.asarray(site.layout.select(np.broadcast_to(False, held.shape) if held.fixed else read()))
    entry = Entry(held, site, values.shape, lambda: np.asarray(site.layout.select(read())))
    entry.join()
    entry.flat = not held.fixed and is_flat(values)
    tensor = source.get(site.name)
    entry.fits = tensor is not None and tensor.shape == entry.place.whole
    if held.fixed:
        entry.stands = True
    elif tensor is not None and entry.fits:
        entry.stands = not is_readable(tensor) or sample_agrees(values, held.dtype, tensor, entry.place.offset)
    if entry.stands and tensor is not None:
        entry.units[0].put(entry.units[0].named, BY_NAME)
    return entry


def place_the_rest(new: Sequence[Entry], earlier: Sequence[Entry], source: Mapping[str, Tensor]) -> None:
    """`earlier` are those of the rank's other model chunks, which stay where they are."""
    for entry in (entry for entry in new if entry.flat and entry.stands):
        entry.stands = False  # its module may yet turn out to be another
        entry.join()
    entries, pending = [*earlier, *new], [entry for entry in new if not entry.stands]
    _search([entry for entry in pending if not entry.flat], Search(source, Claims(units_of(entries))))
    reconcile.let_names_win(units_of(entries), source)
    reconcile.drop_repeats(units_of(entries))
    reconcile.follow_majority(units_of(pending))
    reconcile.keep_order(units_of(pending))
    reconcile.extend_patterns(units_of(entries), source)
    weights = leftovers.weights_of(new)
    for among in ([entry for entry in pending if entry not in weights], pending):
        leftovers.follow_weights(weights, source)
        reconcile.drop_repeats(units_of(entries))
        for rule in (leftovers.by_name, leftovers.by_likeness):
            if not all(entry.parts for entry in among):
                rule(entries, among, source, Modules(entries, source).parameter)


def _search(entries: Sequence[Entry], search: Search) -> None:
    unfound = []
    for entry in entries:
        found = search.whole(entry.units[0]) if entry.shape else []
        if not found and len(entry.shape) == 3:
            entry.unstack()
        for unit in entry.units:
            parts = found if unit.plane is None else search.whole(unit)
            if len(parts) == 1:
                unit.put(tuple(parts), BY_VALUE)
            elif not parts:
                unfound.append(unit)
    for part in (part for entry in entries for part in entry.parts):
        search.drop(part.source)
    for unit in unfound:
        if lines := search.lines(unit):
            unit.put(lines, BY_VALUE)
    for entry in entries:
        if not entry.parts:
            entry.join()
