"""Running `align run` with faults seeded, and marking its findings."""

from __future__ import annotations

import contextlib
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from alignment.cli.main import main
from alignment.compare.limits import LIMITS

from .catalogue import Fault

Finding = dict[str, Any]


class Mark(NamedTuple):
    found: bool
    located: bool  # the first finding has the right phase, and no finding names another module
    cause: str  # right, unknown or wrong; one wrong cause among the findings makes it wrong


def run(faults: Sequence[Fault], out: Path, precision: str = "lifted") -> dict[str, Any]:
    """The result of one run with all of `faults`, which must share a case and a side."""
    precision = faults[0].precision or precision
    sets = ["train.steps=2", "prove_determinism=false", f"precision={precision}"]
    sets += [each for fault in faults for each in fault.sets]
    if patches := [str(fault.patch) for fault in faults if fault.patch]:
        combined = out.with_suffix(".py")
        calls = "".join(f"    runpy.run_path({path!r})['patch'](model)\n" for path in patches)
        combined.write_text(f"import runpy\n\n\ndef patch(model):\n{calls}")
        sets.append(f"sides.{faults[0].side}.patch={combined}")
    command = ["run", faults[0].case, "--json", "--no-baseline", "--out", str(out)]
    command += [word for each in sets for word in ("--set", each)]
    # In this process, so that a sweep's runs are forked from the same parents.
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
        main(command)
    result = json.loads(printed.getvalue())
    if result["error"] == "interrupted":
        raise KeyboardInterrupt
    return result


def shows_in_bfloat16(finding: Finding) -> bool:
    """Whether bf16 alone would show it: the error is large, or the fault is in a shape, a dtype or a choice."""
    errors = [float(finding[name]) for name in ("rel_l2", "rel_max") if finding[name] is not None]
    return not errors or finding["kind"] == "choice" or not max(errors) <= LIMITS["bfloat16"]


def belongs(finding: Finding, fault: Fault) -> bool:
    return bool(fault.where and re.fullmatch(fault.where, finding["name"]))


def rank_of_line(fault: Fault, findings: Sequence[Finding]) -> int | None:
    """The place of the fault's line among those that its first finding gives for its side, from 1."""
    places = next((each["source"].get(fault.side, []) for each in findings if belongs(each, fault)), [])
    return next((rank for rank, place in enumerate(places, 1) if re.search(fault.line, place["code"])), None)


def mark(fault: Fault, findings: Sequence[Finding]) -> Mark:
    if not findings:
        return Mark(False, False, "")
    located = findings[0]["phase"] == fault.phase and all(belongs(finding, fault) for finding in findings)
    claims = [f"{each['cause_kind']}: {each['cause']}" for each in findings if each["cause_kind"] != "unknown"]
    if not all(fault.cause and re.match(fault.cause, claim) for claim in claims):
        return Mark(True, located, "wrong")
    return Mark(True, located, "right" if claims else "unknown")
