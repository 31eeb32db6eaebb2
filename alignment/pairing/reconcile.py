"""What to do when names and values disagree. Pairing may undo a difference of convention, but never a fault."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from alignment.dump.model import Tensor
from alignment.pairing.held import Claims, Part, Parts, Unit
from alignment.pairing.words import numbers, renumber, template

BY_NAME, BY_VALUE, BY_PATTERN = "by name", "by value", "like the same parameter in other layers or experts"


def _family(unit: Unit) -> Hashable:
    return template(unit.entry.name), tuple(sorted(unit.shape))


def _families(units: Sequence[Unit]) -> list[list[Unit]]:
    families = collections.defaultdict(list)
    for unit in units:
        families[_family(unit)].append(unit)
    return list(families.values())


def _arrangement(unit: Unit) -> Hashable:
    """A unit's place in the source, without the numbers of layers and experts."""
    return tuple((template(part.source), part.plane is None, *part[2:]) for part in unit.parts)


def _voters(family: Sequence[Unit]) -> list[Unit]:
    return [unit for unit in family if unit.parts and not unit.entry.flat]


def _with_numbers(part: Part, new: Sequence[int]) -> Part:
    return part._replace(source=renumber(part.source, new), plane=None if part.plane is None else new[-1])


def _is_named(unit: Unit) -> bool:
    """Whether the values lie where the name puts them. Those of a shard lie in lines that its name gives too."""
    (named,), place = unit.named, unit.entry.place
    if len(unit.parts) != 1 or (part := unit.parts[0])[:3] != named[:3]:
        return False
    if part.ours is None or part.theirs is None:
        return True
    start, count = (0, *place.offset)[part.axis - 2], len(part.ours)
    return part.ours == tuple(range(count)) and part.theirs == tuple(range(start, start + count))


def let_names_win(units: Sequence[Unit], source: Mapping[str, Tensor]) -> None:
    """For the units whose names the source has."""
    known = [unit for unit in units if unit.entry.name in source and not unit.entry.stands]
    foreign = _coincidences(units, known)
    # A source that stores its linears [in, out] has the square ones so too.
    turned = any(_is_turned(unit) and unit.entry.held.oriented and len(set(unit.shape)) > 1 for unit in units)
    pending, overruled = set(known) - foreign, []
    # A name map may have split a fused weight at the wrong places.
    torn = {id(unit.entry.held) for unit in known if len(unit.parts) > 1}

    def is_convention(unit: Unit, voters: int) -> bool:
        return _is_convention(unit, voters, turned=turned, torn=id(unit.entry.held) in torn)

    for family in _families(units):
        voters = _voters(family)
        shared = len({_arrangement(unit) for unit in voters}) == 1
        if shared and _is_renumbered(voters, source):
            continue
        for unit in (unit for unit in family if unit in pending):
            if not unit.parts:
                agreed = shared and not voters[0].entry.stands and not _is_named(voters[0])
                convention = agreed and is_convention(voters[0], len(voters))
                overruled += [unit] if unit.entry.fits and not unit.entry.flat and not convention else []
            elif unit.entry.fits:
                if _is_named(unit) or not (shared and is_convention(unit, len(voters))):
                    overruled.append(unit)
            elif unit.plane is None and any(each.entry.stands for each in voters):
                overruled.append(unit)
    # The sites of one tensor are regrouped together or not at all.
    together = {id(unit.entry.held) for unit in overruled if unit.plane is None and not _is_named(unit)}
    for unit in known:
        if unit.entry.fits and id(unit.entry.held) in together and any(p.source != unit.entry.name for p in unit.parts):
            overruled.append(unit)
    for unit in overruled:
        unit.put(unit.named, BY_NAME)


def _is_turned(unit: Unit) -> bool:
    return any(part.transposed for part in unit.parts)


def _coincidences(units: Sequence[Unit], known: Sequence[Unit]) -> set[Unit]:
    """Units whose names mean something else in the source: a unit of another name has the values stored there."""
    found: set[Unit] = set()
    named = set(known)
    strangers = [unit for unit in units if unit not in named and not unit.entry.stands]
    while strangers:
        taken = {part.source for unit in strangers for part in unit.parts}
        strangers = [
            unit
            for unit in known
            if unit not in found and unit.entry.name in taken and all(p.source != unit.entry.name for p in unit.parts)
            if unit.parts
        ]
        found.update(strangers)
    return found


def _is_renumbered(voters: Sequence[Unit], source: Mapping[str, Tensor]) -> bool:
    """Whether a rank numbers its layers or experts from 0, although they start later in the source."""
    if any(len(unit.parts) > 1 or template(unit.parts[0].source) != template(unit.entry.name) for unit in voters):
        return False
    if any(len(unit.numbers) != len(unit.parts[0].numbers) for unit in voters):
        return False
    shifts = {tuple(b - a for a, b in zip(unit.numbers, unit.parts[0].numbers, strict=True)) for unit in voters}
    shift = shifts.pop()
    moved = [i for i, step in enumerate(shift) if step]
    return not shifts and bool(moved) and all(shift[i] > 0 == min(unit.numbers[i] for unit in voters) for i in moved)


def _is_convention(unit: Unit, voters: int, *, turned: bool, torn: bool) -> bool:
    held, sources = unit.entry.held, {part.source for part in unit.parts}
    if not sources <= {site.name for site in held.sites}:
        return False
    if unit.plane is not None and any(part.plane != unit.named[0].plane for part in unit.parts):
        return False
    if torn:
        return True
    if sources != {unit.entry.name}:
        return not held.oriented and voters > 1 and numbers(*sources) == numbers(unit.entry.name)
    return not held.oriented or (turned and _is_turned(unit))


def drop_repeats(units: Sequence[Unit]) -> None:
    """Two units may not have the same place. The unit whose name or numbers fit that place keeps it."""
    claims = Claims(unit for unit in units if unit.entry.stands)

    def doubt(unit: Unit) -> tuple[bool, bool]:
        return unit.how == BY_VALUE, unit.numbers != unit.parts[0].numbers

    for unit in sorted((unit for unit in units if unit.parts and not unit.entry.stands), key=doubt):
        if claims.rivals(unit, unit.parts):
            unit.put((), "")
        claims.add(unit)


def follow_majority(units: Sequence[Unit]) -> None:
    """Arrange the exceptions in a family like the majority, if that only reorders the places that they have taken."""
    turned = 2 * sum(map(_is_turned, units)) > sum(len(unit.shape) == 2 for unit in units if unit.parts)
    wanted: dict[Unit, Parts] = {}
    for family in _families([unit for unit in units if unit.how == BY_VALUE]):
        counts = collections.Counter(map(_arrangement, family))
        model = max(family, key=lambda unit: (counts[_arrangement(unit)], _is_turned(unit) == turned))
        for unit in family if len(counts) > 1 and len({part.numbers for part in model.parts}) == 1 else ():
            own = {part.numbers for part in unit.parts}
            if _arrangement(unit) != _arrangement(model) and unit.shape == model.shape and len(own) == 1:
                (new,) = own
                if len(new) == len(model.parts[0].numbers):
                    wanted[unit] = tuple(_with_numbers(part, new) for part in model.parts)
    claims = Claims(units)
    while refused := [
        unit
        for unit, parts in wanted.items()
        if not all((holders := claims.holders((part,))) and wanted.keys() >= set(holders) for part in parts)
    ]:
        for unit in refused:
            del wanted[unit]
    moved = Claims(Unit(unit.entry, unit.plane, parts) for unit, parts in wanted.items())
    if all(len(moved.holders(parts)) == len(parts) for parts in wanted.values()):
        for unit, parts in wanted.items():
            unit.put(parts, BY_PATTERN)


def keep_order(units: Sequence[Unit]) -> None:
    """Layers and experts keep their order under any names, so two with swapped weights are a fault."""
    groups = collections.defaultdict(list)
    for unit in (unit for unit in units if unit.how != BY_NAME):
        for at, part in enumerate(unit.parts):
            form = template(part.source), part.plane is None, part.transposed, part.axis, len(part.ours or ())
            groups[template(unit.entry.name), unit.shape, form].append((unit, at))
    for slots in groups.values():
        slots.sort(key=lambda slot: (slot[0].numbers, min(slot[0].parts[slot[1]].ours or (0,))))
        found = [unit.parts[at] for unit, at in slots]
        for (unit, at), ours, due in zip(slots, found, sorted(found, key=_position), strict=True):
            if ours is not due:
                part = due._replace(ours=ours.ours)
                unit.put((*unit.parts[:at], part, *unit.parts[at + 1 :]), "by number")


def _position(part: Part) -> tuple[tuple[int, ...], int]:
    return part.numbers, part.theirs[0] if part.theirs else 0


def extend_patterns(units: Sequence[Unit], source: Mapping[str, Tensor]) -> None:
    """Place a unit whose values were found nowhere like the others of its family."""
    claims = Claims(units)
    for family in _families(units):
        placed = [unit for unit in _voters(family) if len({part.numbers for part in unit.parts}) == 1]
        if not placed or all(unit.parts for unit in family):
            continue
        usual = collections.Counter(map(_arrangement, placed)).most_common(1)[0][0]
        placed = [unit for unit in placed if _arrangement(unit) == usual]
        model = placed[0]
        for unit in (unit for unit in family if not (unit.parts or unit.entry.stands) and unit.shape == model.shape):
            for new in _likely_numbers(unit, placed):
                parts = tuple(_with_numbers(part, new) for part in model.parts)
                exist = all(_is_like(a, b, source) for a, b in zip(parts, model.parts, strict=True))
                if exist and not claims.holders(parts):
                    unit.put(parts, BY_NAME if parts == unit.named else BY_PATTERN)
                    claims.add(unit)
                    break


def _is_like(part: Part, model: Part, source: Mapping[str, Tensor]) -> bool:
    shape = source[model.source].shape
    inside = part.plane is None or 0 <= part.plane < shape[0]
    return part.source in source and source[part.source].shape == shape and inside


def _likely_numbers(unit: Unit, examples: Sequence[Unit]) -> Iterator[tuple[int, ...]]:
    """Each of the source's numbers is one of ours plus a constant, or is constant."""
    examples = [each for each in examples if len(each.numbers) == len(unit.numbers)]
    choices = []
    for j in range(len(examples[0].parts[0].numbers) if examples else 0):
        theirs = [each.parts[0].numbers[j] for each in examples]
        options = []
        for i in sorted(range(len(unit.numbers)), key=lambda i: abs(i - j)):
            if len(shifts := {b - each.numbers[i] for each, b in zip(examples, theirs, strict=True)}) == 1:
                options.append(unit.numbers[i] + shifts.pop())
        choices.append(options or theirs[:1] * (len(set(theirs)) == 1))
    return itertools.product(*choices) if examples else iter(())
