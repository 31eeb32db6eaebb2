"""Seed each fault in turn, and print what `align run` made of it as a Markdown table.

python -m benchmarks.faults [GROUP_OR_FAULT ...] [--precision P] [--seeds N] [--keep DIR]

Each row is one `align run` of two steps, Megatron against Paddle, with no baseline. A fault is a `--set`, or a file in
patches/ that also works as `--set sides.SIDE.patch=FILE`. catalogue.py holds the expected diagnosis.

- found: the run has a finding.
- located: the first finding has the right phase, and every finding names the seeded module or parameter.
- line: the rank of the fault's line among its side's source lines. Where a patch only changes a setting or drops a
  call, that is the line that reads the setting or makes the call.
- cause: `right` if every stated cause has the expected kind and figures, `wrong` if one has not, and else `unknown`.

It exits with 1 on a wrong cause, a false alarm or a run that fails. The group `controls` must give no finding: experts
summed in reverse, transposed GEMMs, two threads, and TP2+SP against one process. tests/diagnosis/test_seeded_faults.py
seeds 16 faults in one run, and requires exactly 16 findings.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from alignment.launch.parents import warm_parents

from .catalogue import BY_NAME, GROUPS, Fault, clean
from .scoring import mark, rank_of_line, run, shows_in_bfloat16


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"faults, or groups of them: {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--precision", choices=("lifted", "float32", "bfloat16"), default="lifted")
    parser.add_argument("--seeds", type=int, default=0, metavar="N", help="run N clean seeds instead of the default")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep every run here (about 200 MB each)")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in GROUPS and name not in BY_NAME]:
        parser.error(f"no such fault or group: {', '.join(unknown)}")
    return args


def _row(*cells: object) -> None:
    texts = (("yes" if cell else "no") if isinstance(cell, bool) else str(cell) for cell in cells)
    print("| " + " | ".join(text.replace("|", r"\|").replace("\n", " ") for text in texts) + " |", flush=True)


def _table(title: str, faults: Sequence[Fault], root: Path, args: argparse.Namespace) -> bool:
    """Whether every run finished, with no wrong cause and no false alarm."""
    print(f"\n## {title}, {args.precision}\n")
    _row("Fault", "Found", "Located", "Cause", "Line", "Findings", "The first says")
    _row(*["---"] * 7)
    marks, ranks, errors, coarse = [], [], 0, 0
    for fault in faults:
        out = root / f"{fault.name}_{args.precision}"
        result = run([fault], out, args.precision)
        if not args.keep:
            _prune(out, fault)
        if result["verdict"] == "error":
            errors += 1
            _row(fault.name, "error", "", "", "", "", result["error"])
            continue
        findings = result["findings"]
        marks.append((fault, marked := mark(fault, findings)))
        coarse += any(map(shows_in_bfloat16, findings))
        ratios = [note.partition("; ")[2] for note in result["notes"] if "largest ratio" in note]
        said = "; ".join([result["verdict"], *ratios])
        said = "{phase} `{name}`: {cause}".format(**findings[0]) if findings else said
        ranks += [rank_of_line(fault, findings)] if fault.line else []
        line = (ranks[-1] or "missed") if fault.line else ""
        _row(fault.name, *(marked if fault.phase else (marked.found, "", "")), line, len(findings), said)
    seeded = [marked for fault, marked in marks if fault.phase]
    alarms = [marked.found for fault, marked in marks if not fault.phase]
    causes = [marked.cause for marked in seeded]
    if seeded:
        found, located = (sum(getattr(marked, name) for marked in seeded) for name in ("found", "located"))
        named = ", ".join(f"{causes.count(word)} {word}" for word in ("right", "unknown", "wrong"))
        print(f"\nOf {len(seeded)}: {found} found, {located} located; causes: {named}.")
        print(f"Of {len(ranks)} with a line: {ranks.count(1)} first, {sum(map(bool, ranks))} among the first three.")
        print(f"Large enough to show in bf16 tensors alone: {coarse}.")
    if alarms:
        print(f"\nFalse alarms: {sum(alarms)} of {len(alarms)}.")
    if errors:
        print(f"\nRuns that ended in an error: {errors}.")
    return not (errors or any(alarms) or "wrong" in causes)


def _prune(out: Path, fault: Fault) -> None:
    """Later runs reuse the Torch side's dumps by hard link, unless this one had weights of its own."""
    for folder in out.glob("*" if fault.name.startswith("seed_") else "paddle*"):
        shutil.rmtree(folder, ignore_errors=True)


def main() -> int:
    args = _arguments()
    names = args.names or ([] if args.seeds else list(GROUPS))
    tables = {name: list(GROUPS[name]) for name in names if name in GROUPS}
    tables["chosen"] = [BY_NAME[name] for name in names if name in BY_NAME]
    tables["clean seeds"] = [clean(seed) for seed in range(1, args.seeds + 1)]
    with tempfile.TemporaryDirectory(prefix="align-faults-") as scratch, warm_parents():
        root = (args.keep or Path(scratch)).absolute()
        root.mkdir(parents=True, exist_ok=True)
        sound = [_table(title, faults, root, args) for title, faults in tables.items() if faults]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
