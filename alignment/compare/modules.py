"""A finding's module on each side: its own name there, its class and its file."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from alignment.compare.tree import BATCH, OPTIMIZER, ROOT
from alignment.dump import classes
from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.model import Dump, Tensor
from alignment.result import Finding, ModuleClass

_AROUND = ("input", "output_grad")  # made by the code around the module that they are named for


def key_of(finding: Finding) -> Key:
    return Key(finding.step, finding.micro, finding.kind, finding.tensor)


def clearest_key(finding: Finding) -> Key:
    """The finding's key to trace. A tensor is preferred to a loss, because it has more values to pair."""
    key = key_of(finding)
    alike = (row.key for row in finding.rows if (row.key.step, row.key.phase) == (key.step, key.phase))
    return next((each for each in alike if each.kind != "loss"), key) if key.kind == "loss" else key


class Modules:
    def __init__(self, dump: Dump) -> None:
        self._classes = functools.cache(functools.partial(classes.read_classes, dump.path))
        named = (each for each in reversed(dump.tensors.values()) if each.native and each.key.kind != "loss")
        self._by_name = {tensor.key.name: tensor for tensor in named}

    def _tensor(self, finding: Finding) -> Tensor | None:
        """One that has the module's own name, if there is one."""
        key = clearest_key(finding)
        own = self._by_name.get(key.name)
        if key.kind in _AROUND or not own:
            return self._by_name.get(finding.name) or (None if finding.name == ROOT else own)
        return own

    def _find(self, finding: Finding) -> tuple[str, classes.Definition | None]:
        tensor = None if finding.name == BATCH else self._tensor(finding)
        known = self._classes(tensor.pieces[0].rank if tensor and tensor.pieces else 0)
        if finding.name.partition(".")[0] == OPTIMIZER:
            return classes.MODEL, known.get(classes.OPTIMIZER)
        native = tensor.native if tensor else classes.MODEL
        while native and native not in known:
            native = native.rpartition(".")[0]
        return native, known.get(native)

    def region(self, finding: Finding) -> str:
        """The module whose code made the finding's tensor; empty for the code outside all modules."""
        return self._find(finding)[0]

    def class_of(self, finding: Finding) -> ModuleClass | None:
        is_whole_model = finding.name == ROOT and finding.kind in PARAMETER_KINDS
        found = self._classes(0).get(classes.MODEL) if is_whole_model else self._find(finding)[1]
        return ModuleClass(**found._asdict()) if found else None


def add_classes(findings: Iterable[Finding], dumps: Mapping[str, Dump]) -> None:
    """`dumps` are paired, and by side."""
    findings = [finding for finding in findings if finding.tensor]
    for side, dump in dumps.items() if findings else ():
        modules = Modules(dump)
        for finding in findings:
            if found := modules.class_of(finding):
                finding.classes[side] = found
