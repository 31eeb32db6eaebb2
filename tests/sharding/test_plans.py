"""Sharded layouts that are refused before anything starts."""

import pytest

SHARDED = "parallel: {dp: 2, sharded_optimizer: true}"


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ("backend: paddle, parallel: {sharded_optimizer: true}", "sharded_optimizer needs ranks to shard over"),
        ("backend: transformers, parallel: {sharded_optimizer: true}", "sharded_optimizer needs ranks to shard over"),
        (f"backend: paddlefleet, {SHARDED}", "backend paddlefleet does not support dp, sharded_optimizer"),
        ("backend: paddle, optimizer: paddle, parallel: {ep: 2, sharded_optimizer: true}", "`sharded_optimizer` alone"),
    ],
)
def test_it_is_refused_by_name(cli, tmp_path, side, message):
    done = cli("run", "glm45_air", "--no-baseline", "--out", tmp_path / "run", "--set", f"sides.paddle={{{side}}}")
    assert done.status == 2 and message in " ".join(done.err.split()), done.err
