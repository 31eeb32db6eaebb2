"""Each module's backward pass against a finite difference of its forward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from alignment.audit import lines
from alignment.audit.balance import LIMIT, Flow, Sums, common_factor, failing_groups, gradient_key, total
from alignment.audit.expected import like
from alignment.audit.subject import Checked, Subject
from alignment.audit.variations import NotApplicableError
from alignment.compare.findings import describe
from alignment.compare.modules import add_classes
from alignment.compare.tree import ROOT, ModuleTree, Origin, group
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.report.wording import count
from alignment.result import Audit, Finding, Row
from alignment.run.diagnosis import only_steps

NAME: Audit = "gradients"
_MOST_HALVINGS = 10  # runs, in search of the tensors that are wrong within their modules


@dataclass
class _Suspects:
    """Tensors of one group of modules whose moves leave an imbalance."""

    modules: list[str]
    keys: list[Key]
    imbalance: float
    error: float
    claimed: list[float] = field(default_factory=list)  # for each direction, as are the true changes
    true: list[float] = field(default_factory=list)


def check(subject: Subject) -> Checked:
    return _Check(subject).run()


class _Check:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._dump = subject, only_steps(subject.plain, [1])
        self._flow, self._tree = Flow(self._dump), ModuleTree(self._dump, self._dump)
        self._checked = Checked()
        self._rows: dict[Key, Row] = {}

    def run(self) -> Checked:
        flow, checked = self._flow, self._checked
        if not any(key.kind == "weight" for key in flow.users):
            raise NotApplicableError("its dump names no trained parameter")
        if broken := [
            key for key, tensor in self._dump.tensors.items() if tensor.finite is False and _must_be_finite(key)
        ]:
            row = Row(broken[0], "diverged", math.nan, math.nan, LIMIT, problem="nonfinite")
            checked.rows, checked.findings = [row], [self._finding([row], "it has NaN or Inf", "nonfinite")]
            return checked
        rounds = [[key for key in flow.users if flow.is_apart(key) == apart] for apart in (True, False)]
        rounds = list(filter(None, rounds))
        runs = self._moved([(keys, 1) for keys in rounds])
        if len(rounds) > 1:
            flow.learn_terms(runs[0])
            checked.untested.append(
                f"{min(flow.apart)} has a loss of its own, so the detach of its inputs is taken as deliberate"
                + f"; the same goes for {len(flow.apart) - 1:,} more" * (len(flow.apart) > 1)
            )
        self._check_factor(flow.sums(runs[-1], rounds[-1], 1))
        for keys, run in reversed(list(zip(rounds, runs, strict=True))):
            self._report(self._narrowed(self._out_of_balance(keys, run)))
        checked.rows = checked.isolated = [self._rows[key] for key in sorted(self._rows, key=self._order)]
        checked.findings.sort(key=lambda finding: self._order(finding.rows[0].key))
        checked.detail = f"{count(len({*flow.users.values()}), 'module')} against finite differences"
        add_classes(checked.findings, {self._subject.name: self._dump})
        checked.trace = functools.partial(lines.of_gradients, self._subject)
        return checked

    @functools.cached_property
    def _places(self) -> dict[Key, int]:
        return {key: place for place, key in enumerate(self._dump.tensors)}

    def _order(self, key: Key) -> int:
        return self._places.get(key, len(self._places))

    def _moved(self, moves: Sequence[tuple[Collection[Key], int]]) -> list[Dump]:
        """One isolated run for each set of tensors and direction."""
        subject, flow, requests = self._subject, self._flow, []
        for keys, direction in moves:
            wanted = set(keys)
            given = (
                like(tensor, flow.moved(key, direction)) if key in wanted else tensor
                for key, tensor in self._dump.tensors.items()
                if flow.is_given(key)
            )
            path = subject.write(NAME, self._dump, given)
            requests.append(subject.request(NAME, subject.usual.training(steps=1), path))
        return subject.run(*requests)

    def _check_factor(self, sums: dict[str, Sums]) -> None:
        """A user's own loop may backpropagate a sum where `loss` is the mean."""
        if (factor := common_factor(sums)) == 1:
            return
        self._flow.weight_factor = factor
        cause = f"the parameters' gradients are {factor:.6g} times the derivative of the step's loss"
        if not self._subject.plan.backend:
            self._checked.untested.append(f"{cause}, which is taken as the command's own scale")
            return
        keys = [gradient_key(key) for key in self._flow.users if key.kind == "weight"]
        rows = [Row(key, "diverged", abs(factor - 1), abs(factor - 1), LIMIT) for key in keys if key in self._places]
        self._rows |= {row.key: row for row in rows}
        self._checked.findings.append(self._finding(rows, cause, "factor", ROOT))

    def _out_of_balance(self, keys: list[Key], run: Dump) -> list[_Suspects]:
        """A wrong gradient shows alike in a move and in its opposite. Curvature, and a kink such as ReLU's, do not."""
        flow = self._flow
        sums = forth = back = flow.sums(run, keys, 1)
        if failing_groups(flow, forth):
            back = {name: each.opposite() for name, each in flow.sums(self._moved([(keys, -1)])[0], keys, -1).items()}
            sums = {name: each.mean_with(back[name]) for name, each in forth.items()}
        errors, suspects = {name: min(each.error, LIMIT) for name, each in sums.items()}, []
        for modules in failing_groups(flow, sums):
            one, other, both = (total(each, modules) for each in (forth, back, sums))
            if abs(one.imbalance - other.imbalance) > abs(both.imbalance):  # false of a NaN
                if not (one.holds or other.holds):
                    self._checked.untested.append(
                        f"{modules[0]} is not smooth at these inputs, so its gradient was only held to {both.error:.0e}"
                    )
            else:
                own = [key for key in keys if flow.users[key] in modules]
                suspects.append(_Suspects(modules, own, both.imbalance, both.error))
        for key in keys:
            error = errors[flow.users[key]]
            self._rows.setdefault(gradient_key(key), Row(gradient_key(key), "rounding", error, error, LIMIT))
        return suspects

    def _narrowed(self, suspects: list[_Suspects]) -> list[_Suspects]:
        """Each run moves half of one set of tensors in every group. The other half has the rest of the imbalance."""
        for _ in range(_MOST_HALVINGS):
            open_ = {each.modules[0]: each for each in reversed(suspects) if self._halves(each.keys)[1]}
            if not open_:
                break
            moved = [key for each in open_.values() for key in self._halves(each.keys)[0]]
            sums = self._flow.sums(self._moved([(moved, 1)])[0], moved, 1)
            for whole in open_.values():
                first = total(sums, whole.modules).imbalance
                parts = zip(self._halves(whole.keys), (first, whole.imbalance - first), strict=True)
                scale = whole.error / abs(whole.imbalance)
                found = [_Suspects(whole.modules, keys, part, abs(part) * scale) for keys, part in parts]
                least = min(max(LIMIT, whole.error / 1000), whole.error / 3)
                if found := [each for each in found if each.error > least]:
                    at = suspects.index(whole)
                    suspects[at : at + 1] = found
        return suspects

    def _halves(self, keys: list[Key]) -> tuple[list[Key], list[Key]]:
        """A tensor's microbatches stay together, and so do the tensors of one owner for as long as they can."""
        owners = {key: self._owner(key) for key in keys}
        labels: dict[Key, object] = dict(owners) if len({*owners.values()}) > 1 else {key: key[2:] for key in keys}
        distinct = list(dict.fromkeys(labels.values()))
        first = distinct[: (len(distinct) + 1) // 2]
        return [key for key in keys if labels[key] in first], [key for key in keys if labels[key] not in first]

    def _owner(self, key: Key) -> str:
        gradient = gradient_key(key)
        return self._tree.owner(gradient) if gradient in self._places else self._tree.holder(key.name)

    def _report(self, suspects: list[_Suspects]) -> None:
        self._measure_factors(suspects)
        rows, owners, causes = [], [], {}
        for each in suspects:
            keys = each.keys or [next(iter(self._flow.makers))]
            owner = owner.pop() if len(owner := set(map(self._owner, keys))) == 1 else each.modules[0]
            for key in keys:
                shown = gradient_key(key) if gradient_key(key) in self._places else key
                rows.append(row := Row(shown, "diverged", each.error, each.error, LIMIT))
                self._rows.pop(gradient_key(key), None)
                self._rows[shown], causes[shown] = row, _cause(each)
                owners.append(owner)
        for origin in group(rows, owners):
            origin.rows.sort(key=lambda row: self._order(row.key))
            self._checked.findings.append(self._finding(origin.rows, *causes[origin.rows[0].key], origin.module))

    def _measure_factors(self, suspects: list[_Suspects]) -> None:
        """One ratio of the recorded to the true change is always there. It is a factor only if another move has it."""
        modules = [each.modules[0] for each in suspects]
        alone = [each for each in suspects if modules.count(each.modules[0]) == 1 and each.keys]
        moved = [key for each in alone for key in each.keys]
        again = self._flow.sums(self._moved([(moved, 2)])[0], moved, 2) if moved else {}
        for each in suspects:
            imbalances = [each.imbalance, *([total(again, each.modules).imbalance] if each in alone else [])]
            for direction, imbalance in enumerate(imbalances, 1):
                each.claimed.append(sum(self._flow.claimed(key, direction) for key in each.keys))
                each.true.append(each.claimed[-1] + imbalance)

    def _finding(self, rows: list[Row], cause: str, kind: str, module: str = "") -> Finding:
        name = self._subject.name
        finding = describe(
            self._tree, Origin(module or self._tree.owner(rows[0].key), rows), (name, name), isolated=True
        )
        finding.cause, finding.cause_kind, finding.rel_max = cause, kind, None
        if kind != "nonfinite":
            finding.phase = "backward"
        return finding


def _must_be_finite(key: Key) -> bool:
    """An activation may hold a mask of -inf."""
    return key.phase == "backward" or key.kind in ("loss", "weight")


def _cause(suspects: _Suspects) -> tuple[str, str]:
    if not any(suspects.claimed):
        return "it changes the loss, and gets no gradient", "absent"
    ratios = [claimed / true for claimed, true in zip(suspects.claimed, suspects.true, strict=True) if true]
    if len(ratios) == 2 and abs(ratios[0] - ratios[1]) < 1e-3 * min(abs(ratios[0] - 1), abs(ratios[0])):
        return f"its gradient is {ratios[0]:.4g} times the derivative of its forward pass", "factor"
    return "its gradient is not the derivative of its forward pass", "gradient"
