"""Differences that follow from another one even in an isolated run, and so belong to that one's finding.

Each of these is one finding, in `align diff` too:

- A side lacks parameters: a `load` finding at the outermost module that it lacks, and one for all layers that lack the
  same. It accounts for all that follows, except other weights and other modules' own results.
- A side freezes parameters: a `backward` finding at the parameter or the outermost frozen module. It accounts for their
  updates, the gradient norm, the clip factor, and the activation gradients that no longer flow.
- A side adds a term to what it backpropagates: `objective`, of kind `term`, with the routers' gradients. There is no
  such finding where a recorded term, a term's weight or the loss already differs.
- A loss term counts padding, and the other side packs its rows: that term, of kind `padding`, with its module's
  gradients and those of the parameters that the padding trains.
- The microbatches have other shares of the gradient: `loss`, of kind `averaging`, with the parameters' gradients.
  `align run` makes the isolated side weigh its microbatches as the first did, so there every gradient is still checked.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence

from alignment.compare.counted_padding import reached_by, trained_on_padding
from alignment.compare.measure import measure
from alignment.compare.parameters import FROZEN, UNPAIRED, frozen_modules, lacked_modules
from alignment.compare.resumed import OPTIMIZER_STATE, RESUME, WEIGHTS
from alignment.compare.shares import LOSS, OBJECTIVE, PER_TOKEN, is_derived, is_objective, is_share, share_ratio
from alignment.compare.terms import extra_term
from alignment.compare.tree import OWN_KINDS, ModuleTree, Origin
from alignment.compare.views import view_of
from alignment.dump.keys import STATE_KINDS, STEP_COUNT, Key
from alignment.dump.model import Dump, Tensor
from alignment.result import Row

_ACTIVATION_GRADIENTS = ("output_grad", "input_grad")
_NUMBER = re.compile(r"\b\d+\b")
_CLIP_FACTOR, _RATE = "optimizer.clip_factor", "optimizer.lr"


def gather(
    tree: ModuleTree, rows: Sequence[Row], owners: dict[Key, str], waived: Sequence[Row] = (), *, isolated: bool
) -> list[Origin]:
    """Group `rows` into origins.

    The first row of each origin shows its cause. `owners` has the module that each row would belong to by itself.
    """
    found = _Gathering(tree, rows, owners, isolated=isolated)
    found.resumed()
    found.unpaired_parameters()
    found.frozen_parameters()
    found.counted_padding()
    found.objective(waived)
    found.shares()
    found.inherited_state()
    return found.origins()


class _Gathering:
    def __init__(self, tree: ModuleTree, rows: Sequence[Row], owners: dict[Key, str], *, isolated: bool) -> None:
        self._tree, self._rows, self._owners, self._isolated = tree, rows, dict(owners), isolated
        self._dumps = tree.reference, tree.other
        self._open = {row.key: row for row in rows}  # those that nothing has accounted for yet
        self._consequences: set[Key] = set()
        self._proven: dict[Key, Key] = {}
        self._clip_differs = {row.key.step for row in rows if row.key.name == _CLIP_FACTOR}

    def origins(self) -> list[Origin]:
        def place(row: Row) -> tuple[int, int]:
            """A share also differs when other tokens count, so any other row of the loss goes first."""
            return row.key.step, 2 if row.key in self._consequences else int(is_share(row.key))

        origins: dict[str, Origin] = {}
        for row in sorted(self._rows, key=place):
            if (owner := self._owners.get(row.key)) is not None:
                origins.setdefault(owner, Origin(owner, proven=self._proven)).rows.append(row)
        order = {row.key: number for number, row in enumerate(self._rows)}
        return sorted(origins.values(), key=lambda origin: order[origin.rows[0].key])

    def resumed(self) -> None:
        """What a load has changed is one finding for the weights and one for the optimizer, whose updates follow."""
        changed = [key for key, row in self._open.items() if row.problem == RESUME]
        leads: dict[str, Key] = {}
        for key in changed:
            del self._open[key]
            is_weight = key.kind == "weight" or (key.kind == "master" and key._replace(kind="weight") in changed)
            self._owners[key] = WEIGHTS if is_weight else OPTIMIZER_STATE
            leads.setdefault(key.name, key)
        for key, row in list(self._open.items()) if changed else ():
            lead = leads.get(STEP_COUNT[1]) or leads.get(key.name)
            if lead and key.kind == "updated" and key.step >= lead.step and not row.problem:
                self._follows(key, lead)

    def inherited_state(self) -> None:
        """State that differed before it was saved belongs to the finding about its parameter's gradient or update."""
        earlier: dict[str, Key] = {}
        for key in (row.key for row in self._rows if row.key in self._owners):
            if key.kind in ("grad", "updated"):
                earlier.setdefault(key.name, key)
            elif key.kind in STATE_KINDS and key in self._open and key.name in earlier:
                self._follows(key, earlier[key.name], proven=True)

    def unpaired_parameters(self) -> None:
        """The models differ, so only weights and other modules' own results from identical inputs still count."""
        leads = list(self._by_module(UNPAIRED, lacked_modules))
        lacked = {row.key.name for row in self._rows if row.problem == UNPAIRED}
        around = {name[:end] for name in lacked for end, letter in enumerate(name) if letter == "."}
        for key, row in list(self._open.items()) if leads else ():
            owner = self._owners[key]
            fed = owner in self._tree.with_input and owner not in around
            own = key.phase == "forward" and key.kind in OWN_KINDS and fed
            if row.status == "missing" or not (key.phase == "load" or (own and self._isolated)):
                self._follows(key, leads[0])

    def frozen_parameters(self) -> None:
        if not (leads := list(self._by_module(FROZEN, frozen_modules))):
            return
        frozen = {row.key.name: row.key for row in reversed(self._rows) if row.problem == FROZEN}
        starved = {lead in self._tree.reference.tensors: lead for lead in reversed(leads)}
        for key, row in list(self._open.items()):
            if key.kind in _ACTIVATION_GRADIENTS and row.status == "missing":
                if lead := starved.get(key in self._tree.reference.tensors):
                    self._follows(key, lead, proven=True)
            elif key.kind == "updated" and key.name in frozen and not row.problem:
                self._follows(key, frozen[key.name], proven=True)
            elif self._follows_gradients(key) and (key.kind == "optimizer" or key.step in self._clip_differs):
                self._follows(key, leads[0])

    def counted_padding(self) -> None:
        """Isolation can pass on nothing at positions that only one side has."""
        for dump in (dump for dump in self._dumps if dump.padding_gradients):
            terms = [key for key, row in self._open.items() if row.status == "diverged" and reached_by(key, dump)]
            trained = {step: trained_on_padding(dump, step) for step in {key.step for key in terms}}
            for key, row in list(self._open.items()):
                if key.step not in trained or key.phase != "backward" or row.status != "diverged" or row.problem:
                    continue
                leads = [term for term in terms if term.step == key.step]
                lead = next((term for term in leads if f"{key.name}.".startswith(f"{self._owners[term]}.")), None)
                if not lead and key.kind == "grad" and self._tree.holder(key.name) in trained[key.step]:
                    lead = next(filter(self._is_routers_term, leads), None)
                if lead:
                    self._follows(key, lead)

    def objective(self, waived: Sequence[Row]) -> None:
        """A differing objective is a finding only if no recorded term differs.

        That finding also takes the gradients that the extra term adds.
        """
        objectives = [key for key, row in self._open.items() if is_objective(key) and row.status == "diverged"]
        for step in dict.fromkeys(key.step for key in objectives):
            own = [key for key in objectives if key.step == step]
            parts = [row.key for row in (*self._rows, *waived) if row.key.step == step and self._is_part(row.key)]
            term = extra_term(self._dumps, step)
            is_term = term and term.one_sided and all(self._owners.get(key) in (LOSS, term.name) for key in parts)
            if parts and not is_term:
                for key in own:
                    del self._open[key], self._owners[key]
                lead = next((key for key in parts if self._is_routers_term(key) and key in self._open), None)
            else:
                lead = own[0]
                self._owners |= dict.fromkeys(own, OBJECTIVE)
                for key in [key for key in parts if term and key.name == term.name and key in self._open]:
                    self._follows(key, lead, proven=True)
            for key, row in list(self._open.items()) if lead else ():
                if lead and key.step == step and row.status == "diverged" and self._follows_a_term(key):
                    self._follows(key, lead)

    def shares(self) -> None:
        """A wrong share also changes the gradients, unless the second side was made to use the first side's shares."""
        shares = [key for key, row in self._open.items() if is_share(key) and row.status == "diverged"]
        leads = {key.step: key for key in reversed(shares)}
        self._owners |= dict.fromkeys(shares, LOSS)
        reweighed = self._tree.other.info.get("reweighed")
        for key, row in list(self._open.items()):
            if not (lead := leads.get(key.step)) or row.status != "diverged" or row.problem or is_share(key):
                continue
            if key.kind in _ACTIVATION_GRADIENTS and self._undoes_the_share(row):
                self._follows(key, lead, proven=True)
            elif not reweighed and (key.kind == "grad" or self._follows_gradients(key)):
                self._follows(key, lead)

    def _by_module(self, problem: str, modules_of: Callable[[Dump, Dump], dict[str, str]]) -> Iterator[Key]:
        """Assign the rows with this problem to their modules, and yield the first row of each module."""
        if not (keys := [key for key, row in self._open.items() if row.problem == problem]):
            return
        modules = modules_of(*self._dumps) | modules_of(*self._dumps[::-1])
        leads: dict[tuple[bool, str], Key] = {}
        for key in keys:
            module = modules.get(key.name, key.name)
            # What every layer lacks is one difference. Frozen modules stay apart, since `known` may name one.
            alike = key in self._tree.reference.tensors, _NUMBER.sub("#", module) if problem == UNPAIRED else module
            if (lead := leads.setdefault(alike, key)) is key:
                self._owners[key] = module
                del self._open[key]
                yield key
            else:
                self._follows(key, lead, proven=True)

    def _follows(self, key: Key, lead: Key, *, proven: bool = False) -> None:
        del self._open[key]
        self._owners[key] = self._owners[lead]
        self._consequences.add(key)
        if proven:
            self._proven[key] = self._proven.get(lead, lead)

    def _follows_gradients(self, key: Key) -> bool:
        """Isolation passes on the reference's gradients and clip factor, so there the update itself must agree."""
        return key.phase == "update" and key.name != _RATE and (key.kind == "optimizer" or not self._isolated)

    @functools.cached_property
    def _routers(self) -> set[str]:
        return {key.name for dump in self._dumps for key in (*dump.tensors, *dump.unpaired) if key.kind == "choice"}

    @functools.cached_property
    def _term_owners(self) -> set[str]:
        tensors = self._tree.reference.tensors
        return {self._tree.owner(key) for key in tensors if key.kind == "loss" and not is_objective(key)}

    def _is_part(self, key: Key) -> bool:
        """Whether a difference in this tensor changes a term of the objective, or shows that its weight differs."""
        if is_derived(key):
            return False
        owner = self._tree.owner(key)
        if key.kind in ("loss", "batch") or key.name.endswith(PER_TOKEN):
            return True
        if key.phase in ("load", "forward"):
            return not self._isolated or owner in self._routers or owner in self._term_owners
        return key.kind == "output_grad" and owner in self._term_owners

    def _is_routers_term(self, key: Key) -> bool:
        """A term that belongs to no module and has no per-token losses, such as one that balances the experts."""
        per_token = key._replace(kind="output", name=key.name + PER_TOKEN)
        alone = key.name != LOSS and not self._tree.enclosing(key.name) and per_token not in self._dumps[0].tensors
        return key.kind == "loss" and alone

    def _follows_a_term(self, key: Key) -> bool:
        if not self._isolated:
            return (key.phase == "backward" and not is_share(key)) or self._follows_gradients(key)
        return key.phase == "backward" and bool({key.name, self._owners[key]} & self._routers)

    def _undoes_the_share(self, row: Row) -> bool:
        """Whether an activation gradient differs only by the ratio of the sides' microbatch shares.

        Activation gradients are recorded relative to the main loss's. So those of another term seem to differ if that
        term ignores the share, or if it uses the share while only the main loss was reweighed.
        """
        a, b = (dump.tensors[row.key] for dump in self._dumps)
        ratio = share_ratio(*self._dumps, row.key.step, row.key.micro)
        if not (ratio and a.has_values and b.has_values and a.shape == b.shape):
            return False
        return any(_is_multiple(a, b, factor, row.limit) for factor in (ratio, 1 / ratio))


def _is_multiple(a: Tensor, b: Tensor, factor: float, limit: float) -> bool:
    left = measure(a, view_of(b, lambda slab: b.read(slab) / factor))
    return max(left.rel_l2, left.rel_max) <= limit
