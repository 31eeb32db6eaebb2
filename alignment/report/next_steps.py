"""What a user can do about a result. A step is offered only where it would work."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from alignment.locations import AUDIT_SUFFIX, RECIPES
from alignment.report.wording import blamed, in_recipes
from alignment.result import Finding, Result

# No `known` entry covers these: after them, isolation has nothing to pass on, or a parameter has no partner.
_NEVER_KNOWN = ("nonfinite", "shape", "length", "unpaired")
_FREEZE_FLAGS = {"baseline": (), "native_baseline": ("--native",)}


class Step(NamedTuple):
    label: str
    purpose: str  # empty where the label says it all
    text: str = ""  # what to type or paste


@dataclass(frozen=True)
class _Run:
    """The `align run` or `align audit` command that gave a result."""

    words: tuple[str, ...]  # the case, and the flags that other commands share with `run`
    has_file: bool  # False for two recipes

    @classmethod
    def of(cls, result: Result) -> _Run | None:
        try:
            words = shlex.split(result.rerun)
        except ValueError:  # a stored result may have been edited
            return None
        if words[:2] != ["align", result.command]:
            return None
        if "--gate" in words:
            del words[words.index("--gate") : words.index("--gate") + 2]
        two_recipes = (
            result.case.removesuffix(AUDIT_SUFFIX) == RECIPES and len(words) > 3 and not words[3].startswith("-")
        )
        return cls(tuple(word for word in words[2:] if word != "--no-baseline"), not two_recipes)

    @property
    def can_freeze(self) -> bool:
        """`align freeze` takes a case as its file has it."""
        return self.has_file and "--set" not in self.words

    def command(self, name: str, *flags: str) -> str:
        return shlex.join(["align", name, *self.words, *flags])


def next_steps(result: Result) -> list[Step]:
    """Nothing for a pass, or for input that was refused before any side started."""
    if result.passed or not (result.sides or result.findings):
        return []
    run = _Run.of(result)
    steps = [Step("rerun", "", result.rerun)] if result.rerun else []
    if result.verdict == "error":
        return steps
    if run:
        return [*_audit(result, run), *_accept(result, run), *steps]
    is_diff = result.rerun.startswith("align diff") or not result.case
    return [*_after_diff(result), *steps] if is_diff else steps


def _audit(result: Result, run: _Run) -> Iterator[Step]:
    """For a difference in the code that neither a baseline, the noise nor a recipe's key puts on one side."""
    if any(each.is_fault and each.tensor and not (blamed(each) or each.recipe) for each in result.findings):
        yield Step("audit", "to look for the side that is wrong, check each side against itself", run.command("audit"))


def _accept(result: Result, run: _Run) -> Iterator[Step]:
    kinds = {finding.cause_kind for finding in result.findings}
    if len(kinds) == 1 and kinds <= _FREEZE_FLAGS.keys():
        if run.can_freeze:
            command = run.command("freeze", *_FREEZE_FLAGS[kinds.pop()])
            yield Step("accept", "if the change is intended, write a new baseline", command)
    elif kinds == {"rounding"}:
        entry = "{name: TENSOR, bound: LARGEST_ERROR, reason: WHY}"
        yield _add_entry(run, "to let a tensor differ by rounding", "waive", entry)
    elif first := next((each for each in result.findings if _can_be_known(each, result)), None):
        kind = f"cause: {first.cause_kind}" + f", audit: {first.audit}" * bool(first.audit)
        entry = f"{{name: {_pattern(first.name)}, {kind}, reason: WHY}}"
        step = _add_entry(run, f"if the difference in {first.name} is intended", "known", entry)
        if all(state == "matches" for state in first.baseline.values()):
            yield step
        elif run.can_freeze:
            yield step
            yield Step("", "then write a new baseline", run.command("freeze"))


def _add_entry(run: _Run, when: str, key: str, entry: str) -> Step:
    if any(word.startswith(f"{key}=") for word in run.words):  # a second --set would replace the first
        return Step("accept", f"{when}, add this to the list in your --set {key}=[...]", entry)
    if run.has_file:
        return Step("accept", f"{when}, add this under `{key}` in the case file", f"- {entry}")
    return Step("accept", f"{when}, add this to the command", f"--set {shlex.quote(f'{key}=[{entry}]')}")


def _can_be_known(finding: Finding, result: Result) -> bool:
    """Whether a `known` entry would cover it. One that a recipe's key removes is better removed."""
    if not finding.is_fault or finding.cause_kind in ("no_longer_occurs", "checkpoint", *_NEVER_KNOWN):
        return False
    if any(key.aligned is not None for key in finding.recipe.values()):
        return False
    lacking = any(row.status == "missing" and row.key.phase != "backward" for row in finding.rows)
    coverable = not lacking and not any(row.problem in _NEVER_KNOWN for row in finding.rows)
    return finding in in_recipes(result) or (finding.isolated and coverable)


def _pattern(name: str) -> str:
    """The name as YAML for a pattern that matches only it."""
    pattern = re.sub(r"[*?[]", r"[\g<0>]", name)
    return pattern if re.fullmatch(r"[A-Za-z_][\w.]*", pattern) else json.dumps(pattern, ensure_ascii=False)


def _after_diff(result: Result) -> Iterator[Step]:
    if not result.findings or len(result.sides) != 2:
        return
    (_, first), (name, second) = result.sides.items()
    if not any(finding.is_fault for finding in result.findings):
        if result.evidence != "rounded":
            yield Step("accept", "to let a tensor differ by rounding, add this to the command", "--waive 'TENSOR: WHY'")
        return
    are_dumps = result.evidence == "tensors" and not (first.files or second.files)
    in_a_module = any(finding.phase in ("forward", "backward") and finding.tensor for finding in result.findings)
    if are_dumps and in_a_module and not second.info.get("isolated"):
        purpose = f"to find every module that differs from identical inputs, capture {name} again with this flag"
        yield Step("isolate", purpose, shlex.join(["--isolate", first.dump]))
