import os
import subprocess
from pathlib import Path

import pytest

import alignment


@pytest.mark.stack
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_capturing_changes_no_bit_whatever_a_plain_model_does(pythons, tmp_path, framework):
    (tmp_path / "path").mkdir()
    (tmp_path / "path" / "alignment").symlink_to(Path(alignment.__file__).parent)
    variables = {**os.environ, "PYTHONPATH": str(tmp_path / "path"), "CUDA_VISIBLE_DEVICES": ""}
    command = [pythons[framework], Path(__file__).with_name("habits.py"), framework, tmp_path]
    assert subprocess.check_output(command, env=variables, text=True).splitlines()[-1] == "[]"
