"""The modules of a comparison, and whose code each tensor comes from, by dotted names alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from alignment.compare.parameters import is_buffer
from alignment.dump.keys import STATE_KINDS, Key
from alignment.dump.model import Dump, Tensor
from alignment.result import Row

ROOT = "model"
BATCH = "batch"
OPTIMIZER = "optimizer"
OWN_KINDS = ("output", "input_grad", "scores", "choice")  # what a module's own code produces
_PARENT_KINDS = ("input", "output_grad")  # what the code around it produces


@dataclass
class Origin:
    module: str
    rows: list[Row] = field(default_factory=list)  # the first shows the cause, and none is of an earlier step
    proven: Mapping[Key, Key] = field(default_factory=dict)  # tensors that are certain to follow from another


class ModuleTree:
    """The modules that both dumps captured."""

    def __init__(self, reference: Dump, other: Dump) -> None:
        self.reference, self.other = reference, other
        shared = [tensor for key, tensor in reference.tensors.items() if key in other.tensors]
        self._modules = {t.key.name for t in shared if t.key.kind in OWN_KINDS and not t.owner}
        self.with_input = {t.key.name for t in shared if t.key.kind == "input"}

    def tensor(self, key: Key) -> Tensor:
        return self.reference.tensors.get(key) or self.other.tensors[key]

    def enclosing(self, name: str) -> str | None:
        while name := name.rpartition(".")[0]:
            if name in self._modules:
                return name
        return None

    def holder(self, parameter: str) -> str:
        return self.enclosing(parameter) or parameter.rpartition(".")[0] or parameter

    def owner(self, key: Key) -> str:
        """The module whose own code computed this tensor from the earlier ones."""
        if key.kind in STATE_KINDS:
            return OPTIMIZER
        if stated := self.tensor(key).owner:
            return stated
        if key.kind in OWN_KINDS:
            return key.name
        if key.kind in _PARENT_KINDS:
            return self.enclosing(key.name) or ROOT
        if key.kind == "loss":
            return self.enclosing(key.name) or key.name
        if key.phase == "update":  # what changes a buffer is neither the optimizer nor its module's forward pass
            return key.name if is_buffer(key.name, self.reference, self.other) else OPTIMIZER
        return BATCH if key.kind == "batch" else self.holder(key.name)


def optimizer_part(kind: str, name: str) -> str:
    """The rate, the clipping and the update itself are three pieces of code, and each can be a finding."""
    return "" if kind != "optimizer" else "rate" if name == "optimizer.lr" else "clipping"


def group(rows: Iterable[Row], owners: Iterable[str]) -> list[Origin]:
    origins: dict[str, Origin] = {}
    for row, owner in zip(rows, owners, strict=True):
        origins.setdefault(owner, Origin(owner)).rows.append(row)
    return list(origins.values())
