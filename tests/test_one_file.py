"""A cause or a file format is added by one new file in its package."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import alignment
from alignment.ranked import Ranked

CAUSE = """
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.registry import Group, hypothesis

@hypothesis(Group.VALUES, rank=125)
def squared(pair):
    return Cause("square", f"{pair.other.name} is squared") if pair.fits(pair.a**2, pair.b) else None
"""
FORMAT = """
from alignment.dump.readers.formats import LOSSES
from alignment.dump.readers.series import Series

@LOSSES.format("a loss a line", rank=50, recognise=lambda head: head.text.startswith("#losses"))
def read(path, options):
    series = Series(path, "a loss a line", options)
    for step, line in enumerate(path.read_text().split()[1:], 1):
        series.add(step, "loss", float(line), 0.0)
    return series
"""


@pytest.fixture
def diff_with(tmp_path):
    def diff(file, source, *inputs):
        shutil.copytree(Path(alignment.__file__).parent, tmp_path / "alignment")
        (tmp_path / "alignment" / file).write_text(source)
        command = [sys.executable, "-m", "alignment", "diff", *inputs]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return diff


def test_a_cause(tmp_path, diff_with):
    values = np.random.default_rng(0).normal(size=(4, 5))
    np.save(tmp_path / "a.npy", values)
    np.save(tmp_path / "b.npy", values**2)
    done = diff_with("compare/explain/square.py", CAUSE, "a.npy", "b.npy")
    assert done.returncode == 1 and "is squared" in done.stdout


def test_a_format(tmp_path, diff_with):
    (tmp_path / "a.txt").write_text("#losses\n2.5\n2.25\n")
    (tmp_path / "b.txt").write_text("#losses\n2.5\n2.75\n")
    done = diff_with("dump/readers/lines.py", FORMAT, "a.txt", "b.txt")
    assert done.returncode == 1 and "step 2" in done.stdout


def test_a_rank_that_is_taken_is_refused_by_name():
    ranked = Ranked("json")
    ranked.add(10, "first", None)
    with pytest.raises(ValueError, match="second cannot have rank 10, which first has"):
        ranked.add(10, "second", None)
