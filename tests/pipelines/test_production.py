"""Each feature of the bundled case `glm52_production` really acts in it. The case's own tests reuse these dumps."""

import json
from pathlib import Path

import numpy as np
import pytest

from alignment.case.load import load_case
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump
from alignment.run.case_run import RunOptions, run_case

pytestmark = pytest.mark.stack
EXPERT_LAYERS = range(1, 10)  # the last two are those of MTP


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    result = run_case(load_case("glm52_production"), RunOptions(root=tmp_path_factory.mktemp("production"))).result
    assert result.passed, result.error or result.findings
    return result


@pytest.fixture(scope="module", params=["torch", "paddle"])
def dump(request, result):
    return open_dump(Path(result.sides[request.param].dump))


def test_it_aligns_with_nothing_accepted(result):
    assert result.max_error < 1e-10 and not result.accepted


def test_megatron_runs_two_virtual_stages_on_each_rank_before_and_after_the_resume(result):
    events = json.loads(Path(result.directory, result.sides["torch"].trace).read_text())["traceEvents"]
    passes = {(each["pid"], each["args"]["step"], each["args"]["chunk"]) for each in events}
    assert passes == {(rank, step, chunk) for rank in range(4) for step in (1, 2, 3) for chunk in (0, 1)}


def test_paddles_own_engine_runs_both_stages(result):
    for rank in range(4):
        log = Path(result.directory, f"paddle/logs/workerlog.{rank}").read_text()
        assert f"Pipeline Info -- num_stages: 2, stage_id: {rank // 2}" in log


def test_the_optimizer_is_sharded_and_the_rows_are_packed(dump):
    assert dump.info["optimizer_shards"] == 2 and dump.info["packed"]


def test_both_mtp_layers_are_trained(dump):
    for layer in (8, 9):
        assert dump.tensors[Key(1, None, "grad", f"model.layers.{layer}.eh_proj.weight")].read().any()


def test_the_auxiliary_loss_has_every_router(dump):
    """A router's is 1 when its experts are used evenly."""
    for micro in range(4):
        loss = dump.tensors[Key(1, micro, "loss", "aux_loss")].read()
        assert len(EXPERT_LAYERS) < loss < 2 * len(EXPERT_LAYERS)


@pytest.mark.parametrize("step", [1, 3])
def test_each_routers_bias_moves_by_the_rate(dump, step):
    for layer in EXPERT_LAYERS:
        name = f"model.layers.{layer}.mlp.gate.e_score_correction_bias"
        before, after = (dump.tensors[Key(step, None, kind, name)].read() for kind in ("weight", "updated"))
        assert np.abs(after - before).max() == pytest.approx(1e-3)


def test_adams_state_is_loaded_and_compared(result, dump):
    key = Key(3, None, "second_moment", "model.layers.1.mlp.experts.3.down_proj.weight")
    assert key in dump.saved and dump.tensors[key].read().any()
    assert key in {row.key for row in result.rows}
