"""From an isolated run's differing tensors to the code that made them differ.

- A module's output, scores or choice, or its input's gradient, belongs to that module.
- Its input, or its output's gradient, belongs to the code around it, in its parent.
- A weight or its gradient belongs to the module that holds it. The finding names the weight if it is the only one.
- Updated weights belong to `optimizer`, or to their modules if those are three or fewer.
- The parameter gradients of most modules, with nothing else, belong to `model`.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from alignment.compare.consequences import gather
from alignment.compare.parameters import FROZEN
from alignment.compare.resumed import RESUME
from alignment.compare.tree import OPTIMIZER, ROOT, ModuleTree, Origin
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.result import Row

# An update that goes wrong in more modules than this is the optimizer's fault, not theirs.
_FEW_MODULES = 3


def locate(tree: ModuleTree, differing: Sequence[Row], waived: Sequence[Row] = ()) -> list[Origin]:
    """The independent origins among the differing rows of an isolated run.

    Each row starts with its owner. Later steps reassign the rows that depend on another origin despite isolation.
    """
    rows = _while_isolated(tree, differing)
    owners = {row.key: tree.owner(row.key) for row in rows}
    steps = (
        _nonfinite,
        _absent,
        _cut_inputs,
        _updates,
        _all_gradients,
        _unseen_inputs,
        _loss_terms,
        _one_native_module,
    )
    for reassign in steps:
        reassign(tree, rows, owners)
    return gather(tree, rows, owners, waived, isolated=True)


def ranks_apart(reference: Dump, row: Row) -> bool:
    """Whether the reference's own ranks disagree here, so that isolation has nothing to pass on."""
    return row.problem == "copies" and any(a.digest != b.digest for a, b in reference.tensors[row.key].copies)


def _while_isolated(tree: ModuleTree, rows: Sequence[Row]) -> list[Row]:
    """Nothing can be passed on from a tensor of another shape, or from a reference whose ranks have drifted apart."""
    for position, row in enumerate(rows):
        if row.problem in ("shape", "length"):
            return list(rows[: position + 1])
        if ranks_apart(tree.reference, row):
            step, phase = row.key.step, row.key.phase
            same = [later for later in rows[position:] if (later.key.step, later.key.phase) == (step, phase)]
            return [*rows[:position], *(same if row.key.kind == "grad" else same[:1])]
    return list(rows)


def _nonfinite(tree: ModuleTree, rows: list[Row], owners: dict[Key, str]) -> None:
    """The reference's own NaN is not passed on, and spreads through the reference."""
    spread = [row.key for row in rows if row.problem == "nonfinite" and tree.tensor(row.key).finite is False]
    if spread:
        owners.update(dict.fromkeys(spread, owners[spread[0]]))


def _absent(tree: ModuleTree, rows: list[Row], owners: dict[Key, str]) -> None:
    """Assign missing tensors to their cause: a cut in the graph, or a layer that one side lacks."""
    absent = [row.key for row in rows if row.status == "missing" and row.problem != FROZEN]
    lacking = [key for key in absent if key.phase != "backward"]
    if lacking:
        owners.update(dict.fromkeys(absent, owners[lacking[0]]))
        return
    cuts: list[str] = []
    starved: dict[str, str] = {}
    for key in absent:
        cut = next((name for name in cuts if name == ROOT or f"{key.name}.".startswith(f"{name}.")), None)
        if cut is None:
            cuts.append(cut := owners[key])
        owners[key] = starved[key.name] = cut
    owners.update({key: starved[owner] for key, owner in owners.items() if key.kind == "grad" and owner in starved})


def _cut_inputs(tree: ModuleTree, rows: list[Row], owners: dict[Key, str]) -> None:
    """If no gradient leaves a child, isolation cannot supply one, so the parent's gradients differ too."""
    absent = [row.key for row in rows if row.status == "missing" and row.key.kind == "input_grad"]
    cuts = {tree.enclosing(key.name): key.name for key in reversed(absent) if owners[key] == key.name}
    owners.update({key: cuts[owner] for key, owner in owners.items() if key.phase == "backward" and owner in cuts})


def _updates(tree: ModuleTree, rows: list[Row], owners: dict[Key, str]) -> None:
    updates = [key for key, owner in owners.items() if owner == OPTIMIZER]
    holders = {key: tree.holder(key.name) for key in updates}
    if all(key.kind == "updated" for key in updates) and len(set(holders.values())) <= _FEW_MODULES:
        owners.update(holders)


def _all_gradients(tree: ModuleTree, rows: list[Row], owners: dict[Key, str]) -> None:
    """When most modules are wrong in nothing but their parameters' gradients, the fault is in what reduces them."""
    explained = {owners[row.key] for row in rows if row.key.kind != "grad" and row.problem != RESUME}
    alone = [key for key, owner in owners.items() if key.kind == "grad" and owner not in explained]
    holders = {tree.holder(key.name) for key in tree.reference.tensors if key.kind == "grad"}
    if len({owners[key] for key in alone}) > max(_FEW_MODULES, 0.75 * len(holders)):
        keys = set(alone)
        apart = {owners[row.key] for row in _without_common_factor([row for row in rows if row.key in keys])}
        owners.update({key: ROOT for key in alone if owners[key] not in apart})


def _without_common_factor(rows: list[Row]) -> list[Row]:
    """If most tensors of the first step differ by one factor: the other tensors, which have their own fault."""
    rows = [row for row in rows if row.key.step == rows[0].key.step]
    usual = statistics.median(row.rel_l2 for row in rows)

    def shares_it(row: Row) -> bool:  # a factor f makes both errors |f - 1|
        return all(abs(error - usual) <= 2 * row.limit * (1 + usual) for error in (row.rel_l2, row.rel_max))

    others = [row for row in rows if not shares_it(row)]
    return others if len(others) < len(rows) / 2 else []


def _unseen_inputs(tree: ModuleTree, rows: list[Row], owners: dict[Key, str]) -> None:
    """If a child's input is not captured, its wrong gradient first shows in its parent's."""
    wrong = [owner for key, owner in owners.items() if key.phase != "update"]
    children = {tree.enclosing(owner): owner for owner in reversed(wrong) if owner not in tree.with_input}
    for key, owner in owners.items():
        if key.kind == "input_grad" and owner in children:
            owners[key] = children[owner]


def _loss_terms(tree: ModuleTree, rows: list[Row], owners: dict[Key, str]) -> None:
    """A module's loss term may read its parent's uncaptured tensors, and so inherit the parent's fault."""
    forward = {key: owner for key, owner in owners.items() if key.phase == "forward"}
    wrong = {owner for key, owner in forward.items() if key.kind != "loss"}
    parents = {owner: tree.enclosing(owner) for owner in forward.values() if owner not in wrong}
    for key, owner in owners.items():
        if (parent := parents.get(owner)) and parent in wrong:
            owners[key] = parent


def _one_native_module(tree: ModuleTree, rows: list[Row], owners: dict[Key, str]) -> None:
    """A module that is fused, or called twice, has several names in the dump and one on each side."""
    first: dict[tuple[str, ...], str] = {}
    same: dict[str, str] = {}
    for key, owner in owners.items():
        native = tuple(d.tensors[key].native for d in (tree.reference, tree.other) if key in d.tensors)
        if key.kind in ("output", "grad") and all(native) and owner in (key.name, tree.holder(key.name)):
            same.setdefault(owner, first.setdefault(native, owner))
    owners.update({key: same.get(owner, owner) for key, owner in owners.items()})
