"""Three real nights of glm52: green, a seeded regression, fixed. The report must name the night, module and change.

.venv/bin/python benchmarks/three_nights.py [--out DIR]
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODULE = "model.layers.1.self_attn.q_a_layernorm"
FAULT = f'''def patch(model):
    dict(model.named_sublayers())["{MODULE}"].eps = 1e-6
'''
NIGHTS = (("monday", [], 0), ("tuesday", ["--set", "sides.paddle.patch=wrong_epsilon.py"], 1), ("wednesday", [], 0))


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"FAILED: expected {wanted!r}, found {found!r}")


def align(folder: Path, *arguments: str) -> int:
    print("$ align", *arguments, flush=True)
    return subprocess.run([sys.executable, "-m", "alignment", *arguments], cwd=folder, check=False).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="a new folder for the runs, the history and the report")
    folder = parser.parse_args().out or Path(tempfile.mkdtemp(prefix="three-nights-"), "nights")
    folder.mkdir(parents=True)
    (folder / "wrong_epsilon.py").write_text(FAULT)
    for label, overrides, status in NIGHTS:
        expect(align(folder, "run", "glm52", "--set", "train.steps=2", *overrides), status)
        expect(align(folder, "report", "runs", "--history", "history", "--label", label), status)

    [regression] = json.loads((folder / "report/report.json").read_text())["history"]["regressions"]
    expect([regression[name] for name in ("last_green", "night", "fixed")], ["monday", "tuesday", "wednesday"])
    expect([finding["name"] for finding in regression["first"]["findings"]], [MODULE])
    overrides = [(item["name"], item["after"]) for item in regression["changes"] if item["kind"] == "override"]
    expect(overrides, [("sides.paddle.patch", "wrong_epsilon.py")])
    print((folder / "report/report.md").read_text())
    print(f"The report names the night, the module and the change: {folder / 'report/report.html'}")


if __name__ == "__main__":
    main()
