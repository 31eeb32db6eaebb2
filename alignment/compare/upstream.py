"""Whether a difference between two free runs may only follow from an earlier one. It then gets no cause of its own."""

from __future__ import annotations

from collections.abc import Sequence

from alignment.compare.policy import size_of
from alignment.compare.shares import is_share
from alignment.compare.tree import ModuleTree, Origin
from alignment.dump.keys import STATE_KINDS, Key
from alignment.result import Row

_FAINT = 1e-3  # of a difference; an earlier one that is smaller still cannot have made it
_ACTIVATIONS = ("input", "output", "scores", "choice")
_ACTIVATION_GRADIENTS = ("output_grad", "input_grad")


class Upstream:
    def __init__(self, tree: ModuleTree, rows: Sequence[Row]) -> None:
        """`rows` are all that were judged, in execution order."""
        self._tree, self._place = tree, {row.key: number for number, row in enumerate(rows)}
        self._differing = [row for row in rows if row.differs or (row.status == "waived" and row.error > row.limit)]

    def of(self, origin: Origin) -> Key | None:
        """The first differing tensor that the origin's first tensor can depend on."""
        lead = origin.rows[0]
        own, size = {row.key for row in origin.rows}, min(size_of(lead), 1.0)
        earlier = [row for row in self._differing if row.key not in own and self._feeds(row.key, lead.key)]
        earlier = [row for row in earlier if row.problem or size_of(row) >= _FAINT * size]
        if (operands := self._operands(lead.key)) and not any(row.key[2:] in operands for row in earlier):
            return None
        return earlier[0].key if earlier else None

    def _feeds(self, source: Key, key: Key) -> bool:
        if source.step != key.step or key.phase == "load" or key.name == "optimizer.lr":
            return False
        if is_share(key):
            return source.kind == "batch"
        if None not in (source.micro, key.micro) and source.micro != key.micro:
            return False
        before = self._place[source] < self._place[key]
        if source.kind == "weight":
            return key.phase != "forward" or self._has_run(source.name, key)
        if source.kind in STATE_KINDS:
            return key.kind == "updated"
        if source.kind in _ACTIVATIONS:
            return before or key.phase != "forward"
        if source.kind in _ACTIVATION_GRADIENTS:
            return (before and key.phase == "backward") or key.kind == "grad" or key.phase == "update"
        if source.kind in ("grad", "optimizer"):
            return key.kind == "updated" or (key.kind == "optimizer" and source.kind == "grad")
        return source.kind == "batch"

    def _has_run(self, parameter: str, key: Key) -> bool:
        """Whether the parameter's module ran before that tensor was made, or may have."""
        output = key._replace(kind="output", name=self._tree.holder(parameter))
        within = f"{key.name}.".startswith(f"{output.name}.")
        return within or self._place.get(output, -1) <= self._place[key]

    def _operands(self, key: Key) -> set[tuple[str, str]]:
        """Kind and name of all that a linear layer or a norm reads. Any other module may read what is not recorded."""
        module = key.name.rpartition(".")[0] if key.kind == "grad" else key.name
        held = {("weight", f"{module}.{name}") for name in ("weight", "bias")}
        needed = {
            "output": {("input", module)},
            "input_grad": {("input", module), ("output_grad", module)},
            "grad": {("input", module), ("output_grad", module)},
        }.get(key.kind, set())
        inside = {each[2:] for each in self._place if f"{each.name}.".startswith(f"{module}.")}
        is_leaf = {each for each in inside if each[0] == "weight"} <= held and inside & held
        return needed | held if needed and needed <= inside and is_leaf else set()
