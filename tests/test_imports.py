"""Imports point one way, and each part imports only what its interpreter has."""

import ast
import sys
from pathlib import Path

import pytest

import alignment

PACKAGE = Path(alignment.__file__).parent
# Each may import those before it. docs/architecture.md has the same order.
IN_A_TRAINER = "errors files locations dump spec patches pairing reference backends drivers capture worker"
IN_THE_HARNESS = "ranked yamlio validation result dump.readers compare descent baseline"
IN_THE_HARNESS += " recipes case launch cutting folders report run audit"
ON_TOP = "api suite plugin cli __main__ __init__"
ORDER = f"{IN_A_TRAINER} {IN_THE_HARNESS} {ON_TOP}".split()
FRAMEWORKS = {"torch", "megatron", "mcore_bridge", "swift", "transformers", "paddle", "paddleformers"}


def part_of(steps):
    return ".".join(steps[:2]) if ".".join(steps[:2]) in ORDER else steps[0]


def imports(path, *, at_once=False):
    """`at_once` leaves out those inside a function."""
    tree = ast.parse(path.read_text())
    for node in tree.body if at_once else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), each.name] for each in node.names)


FILES = {path: part_of(path.relative_to(PACKAGE).with_suffix("").parts) for path in sorted(PACKAGE.rglob("*.py"))}


def ours(path):
    return {
        part_of(steps[1:])
        for steps in imports(path)
        if steps[0] == "alignment" and steps[1:2] not in ([], ["__version__"])
    }


@pytest.mark.parametrize("part", sorted(set(FILES.values())))
def test_a_part_imports_only_those_below_it(part):
    allowed = ORDER[: ORDER.index(part) + 1]
    upward = {path.name: ours(path) - set(allowed) for path in FILES if FILES[path] == part}
    assert not {name: parts for name, parts in upward.items() if parts}


def test_capturing_knows_no_driver():
    assert not [path.name for path, part in FILES.items() if part == "capture" and "drivers" in ours(path)]


def test_what_runs_in_a_trainer_needs_only_numpy_and_the_frameworks():
    has = {*sys.stdlib_module_names, "alignment", "numpy", *FRAMEWORKS}
    inside = [path for path, part in FILES.items() if part in IN_A_TRAINER.split()]
    assert not [
        (path.name, steps[0]) for path in inside for steps in imports(path, at_once=True) if steps[0] not in has
    ]


def test_the_harness_imports_no_framework():
    """Agents, and scripts named `in_LIBRARY.py`, are started in a framework's own interpreter."""
    outside = [path for path, part in FILES.items() if part not in IN_A_TRAINER.split()]
    outside = [path for path in outside if "agents" not in path.parts and not path.name.startswith("in_")]
    assert not [path.name for path in outside if FRAMEWORKS & {steps[0] for steps in imports(path)}]
