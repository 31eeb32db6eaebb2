import json
import os

import pytest

from alignment.launch.setup import Environment

pytestmark = pytest.mark.stack

SCRIPT = """
import os, sys, numpy, paddle
from paddle import nn
paddle.seed(0)
eps = float(os.environ["EPS"])
model = nn.Sequential(nn.Embedding(288, 6), nn.Linear(6, 6), nn.LayerNorm(6, eps), nn.Linear(6, 288))
optimizer = paddle.optimizer.SGD(0.125, parameters=model.parameters())
batches = numpy.load(sys.argv[1])
for step in range(1, int(os.environ.get("STOP") or os.environ["ALIGN_STEPS"]) + 1):
    ids, labels = (paddle.to_tensor(batches[f"{name}/{step}"][0]) for name in ("input_ids", "labels"))
    nn.functional.cross_entropy(model(ids), labels).backward()
    optimizer.step()
    optimizer.clear_grad()
"""


def test_a_users_script_gets_a_baseline_isolation_and_no_pass_when_it_stops_early(tmp_path, monkeypatch, cli):
    paddle = Environment("paddle")
    side = {"command": ["{python}", "train.py", "{batches}"], "env": {"EPS": "1e-5"}}
    side["python"] = os.environ.get(paddle.variable) or str(paddle.python)
    case = {"model": {"tiny": "llama"}, "train": {"steps": 2}, "sides": {"old": side, "new": side}}
    (tmp_path / "mine.yaml").write_text(json.dumps(case))
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    assert cli("freeze", "mine.yaml").status == 0

    done = cli("run", "mine.yaml", "--json", "--set", "sides.new.env.EPS=1e-6")
    [finding] = done.json["findings"]
    assert (done.status, finding["name"], finding["sides_at_fault"], finding["isolated"]) == (1, "2", ["new"], True)

    done = cli("run", "mine.yaml", "--set", "sides.old.env.STOP=1")
    assert done.status == 2 and "training ended after step 1" in done.err

    done = cli("run", "mine.yaml", "--set", "precision=bfloat16", "--set", "train.steps=1")
    assert done.status == 2 and "side old was to run in bfloat16" in done.err and "{dtype}" in done.err
