"""Train each text model that transformers and PaddleFormers both ship, and print the outcomes as a Markdown table.

python -m benchmarks.families [TYPE ...] [--keep DIR]

It reads the types from the installed libraries, and trains each one's tiny model for three steps in float64 without
MTP. The limit is 1e-10, over activations, gradients and updated weights. The table has the number of tensors, or the
library's reason why the model cannot run. It states a cause only if the run passes with the file in patches/ that
removes it, and exits with 1 if a difference has none.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from alignment.cli.main import main as align
from alignment.launch.parents import warm_parents

from .catalogue import Model, models_of
from .shipped import shipped_by_both

TORCH_BACKENDS = ("transformers", "megatron")
ALIGNED, DIFFERS, UNTRACED, CANNOT_RUN = "aligned", "differs", "differs, cause not confirmed", "cannot run"


class Outcome(NamedTuple):
    kind: str
    detail: str


def _run(model: Model, backend: str, out: Path, *, fixed: bool, keep: bool) -> dict[str, Any]:
    paddle = {"backend": "paddleformers"} | ({"patch": str(model.patch)} if fixed else {})
    case = {
        "model": {"tiny": model.type, "num_nextn_predict_layers": 0, **model.keys},
        "sides": {"torch": {"backend": backend}, "paddle": paddle},
    }
    (path := out.with_suffix(".yaml")).write_text(json.dumps(case))
    # In this process, so that the runs are forked from the same parents.
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
        align(["run", str(path), "--json", "--no-baseline", "--out", str(out)])
    result = json.loads(printed.getvalue())
    if result["error"] == "interrupted":
        raise KeyboardInterrupt
    if not keep:
        shutil.rmtree(out, ignore_errors=True)
    return result


def _passed(result: dict[str, Any]) -> bool:
    return result["verdict"] in ("bitwise", "rounding")


def _reason(error: str) -> str:
    """The line that names the library, without the run's paths."""
    found = re.search(r"[\w-]+ cannot .*", error)
    return re.sub(r"(?<![\w.])/\S+/", "", found[0] if found else error.splitlines()[0])


def _outcome(model: Model, backend: str, out: Path, keep: bool) -> Outcome:
    result = _run(model, backend, out, fixed=False, keep=keep)
    if result["verdict"] == "error":
        return Outcome(CANNOT_RUN, _reason(result["error"]))
    if _passed(result):
        return Outcome(ALIGNED, f"{result['compared']:,} tensors, largest error {float(result['max_error']):.0e}")
    first = result["findings"][0]
    where = f"{first['phase']} of `{first['name']}`"
    if model.patch and _passed(after := _run(model, backend, Path(f"{out}_fixed"), fixed=True, keep=keep)):
        return Outcome(DIFFERS, f"{where}; with `{model.patch.name}`, largest error {float(after['max_error']):.0e}")
    return Outcome(UNTRACED, f"{where}: {first['cause']}")


def _outcomes(model: Model, root: Path, keep: bool) -> Iterator[Outcome]:
    """If PaddleFormers cannot run the model, there is nothing to compare any other Torch stack with."""
    blocked = False
    for backend in TORCH_BACKENDS:
        outcome = Outcome(CANNOT_RUN, "") if blocked else _outcome(model, backend, Path(f"{root}_{backend}"), keep)
        blocked |= outcome.detail.startswith("PaddleFormers cannot")
        yield outcome


def _row(*cells: str) -> None:
    print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |", flush=True)


def _sweep(models: list[Model], root: Path, keep: bool) -> bool:
    """Whether each difference has a confirmed cause."""
    _row("Model", *(f"`{backend}` against `paddleformers`" for backend in TORCH_BACKENDS))
    _row(*["---"] * (1 + len(TORCH_BACKENDS)))
    counts = {backend: Counter[str]() for backend in TORCH_BACKENDS}
    confirmed: list[Model] = []
    for number, model in enumerate(models):
        outcomes = list(_outcomes(model, root / f"{number}_{model.type}", keep))
        _row(model.label, *(f"**{kind}**: {detail}".removesuffix(": ") for kind, detail in outcomes))
        for backend, outcome in zip(TORCH_BACKENDS, outcomes, strict=True):
            counts[backend][outcome.kind] += 1
        confirmed += [model] if any(outcome.kind == DIFFERS for outcome in outcomes) else []
    print()
    for model in confirmed:
        print(f"- `{model.fix}.py`: {model.cause}")
    for backend, count in counts.items():
        print(f"\nAgainst `{backend}`: " + "; ".join(f"{kind}: {n}" for kind, n in sorted(count.items())) + ".")
    return not any(count[UNTRACED] for count in counts.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types (default: all that both libraries ship)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep every case file and run here")
    args = parser.parse_args()
    models = [model for name in args.types or shipped_by_both() for model in models_of(name)]
    with tempfile.TemporaryDirectory(prefix="align-families-") as scratch, warm_parents():
        root = (args.keep or Path(scratch)).absolute()
        root.mkdir(parents=True, exist_ok=True)
        return 0 if _sweep(models, root, bool(args.keep)) else 1


if __name__ == "__main__":
    sys.exit(main())
