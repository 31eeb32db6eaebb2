"""The real frameworks give the same result whether their workers are forked or not."""

import pytest

from alignment.compare.diff import diff_dumps
from alignment.dump.reader import open_dump

pytestmark = pytest.mark.stack

SMALL = ("model.num_hidden_layers=2", "data.length=21", "train.steps=2", "prove_determinism=false")
# It draws numbers too, so that a generator left in another state would show.
PATCH = """\
import random, sys, numpy

def patch(model):
    print("forked:", "alignment.launch.agents.forked" in sys.modules)
    framework = sys.modules.get("paddle") or sys.modules["torch"]
    print("drawn:", random.random(), numpy.random.rand(), float(framework.rand([1])))
"""


def printed(run, word):
    lines = {log.relative_to(run): log.read_text().splitlines() for log in run.glob("*/logs/workerlog.*")}
    return {log: [line.partition(word)[2] for line in lines[log] if word in line] for log in lines}


@pytest.mark.parametrize(
    ("case", "overrides", "ranks"),
    [
        ("glm52", [], 2),
        ("glm52_tp2_sp", [], 4),
        ("glm45_air", ["sides.torch.backend=transformers"], 2),
    ],
    ids=["one rank", "two ranks", "the other backends"],
)
def test_forked_or_not(cli, tmp_path, case, overrides, ranks):
    (patch := tmp_path / "patch.py").write_text(PATCH)
    sets = [
        f"--set={each}" for each in (*SMALL, *overrides, f"sides.torch.patch={patch}", f"sides.paddle.patch={patch}")
    ]
    forked, new = (
        cli("run", case, *sets, "--no-baseline", "--json", "--executor", executor, "--out", tmp_path / executor).json
        for executor in ("fork", "process")
    )
    assert forked["passed"], forked["error"] or forked["findings"]
    assert list(printed(tmp_path / "fork", "forked: ").values()) == [["True"]] * ranks
    assert list(printed(tmp_path / "process", "forked: ").values()) == [["False"]] * ranks
    assert printed(tmp_path / "fork", "drawn: ") == printed(tmp_path / "process", "drawn: ")
    for key in ("verdict", "compared", "max_error", "notes", "checks"):
        assert forked[key] == new[key]
    for side in ("torch", "paddle"):
        first, second = (open_dump(tmp_path / executor / side / "dump") for executor in ("fork", "process"))
        assert diff_dumps(first, second).verdict == "bitwise"
        assert first.info == second.info
