import os
import subprocess
from pathlib import Path

import pytest

from alignment import assert_aligned, locations
from alignment.dump.reader import open_dump
from alignment.dump.sketch.merge import length, merged_sketch
from alignment.launch.setup import Environment


@pytest.mark.stack
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_each_framework_computes_the_same_sketch_as_numpy_and_changes_no_bit(framework, tmp_path):
    environment = Environment(framework)
    python = os.environ.get(environment.variable) or environment.python
    command = [python, Path(__file__).with_name("sketch_in_framework.py"), framework, tmp_path]
    variables = {"PYTHONPATH": str(locations.PACKAGE.parent), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    trained = assert_aligned(tmp_path / "trained False", tmp_path / "trained True", gate="bitwise")
    assert trained.evidence == "sketches"
    for where in ("host", "device"):
        full, found = (
            {key.name: tensor for key, tensor in open_dump(tmp_path / name, verify=True).tensors.items()}
            for name in ("full", where)
        )
        assert found.pop("ids").read().tolist() == full["ids"].read().tolist()
        assert found.pop("nan").finite is False
        assert len(found) == 5
        for name, tensor in found.items():
            ours, theirs = merged_sketch(tensor), merged_sketch(full[name])
            assert tensor.is_sketched and tensor.digest.startswith("mix64") == (where == "device")
            assert ours.outliers == theirs.outliers and bool(ours.outliers) == (name == "masked")
            for a, b in ((ours.rest, theirs.rest), (ours.large, theirs.large)):
                assert length(a.projections - b.projections) <= a.error + b.error
                assert abs(a.norm - b.norm) <= a.error + b.error
