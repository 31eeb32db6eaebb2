"""The blind round's seeding edits a library for one process, and its scorer recognises the edited statement."""

import importlib
import json
import sys
import traceback
from pathlib import Path

import pytest

LIBRARY = """def hidden(function):
    return lambda *args: function(*args)


LIMIT = 3


class Layer:
    @hidden
    def forward(self, x):
        y = (
            x + 1
        )
        return y * y
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "toy_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    yield importlib.import_module("toy_library")
    del sys.modules["toy_library"]


def test_a_seeded_function_runs_the_copy_and_its_statement_is_scored(library, tmp_path):
    from benchmarks.blind.scoring import Outcome
    from benchmarks.blind.seeding import RECORD, seed

    layer, copy = library.Layer(), tmp_path / "copy" / "toy_library.py"
    seed("toy_library", [("x + 1", "6 / x")], str(copy.parent))

    assert layer.forward(3) == 4
    with pytest.raises(ZeroDivisionError) as raised:
        layer.forward(0)
    frame = traceback.extract_tb(raised.tb)[-1]
    assert (frame.filename, frame.lineno, frame.line) == (str(copy), 12, "6 / x")
    assert Path(library.__file__).read_text() == LIBRARY

    def scored(*lines, side="torch", file=str(copy)):
        finding = {"source": {side: [{"file": file, "line": line} for line in lines]}}
        seeded = json.loads((copy.parent / RECORD).read_text())
        return Outcome(1, {"findings": [{}, finding]}, seeded).finding_with_line("torch")

    assert scored(11) == scored(14, 14, 13) == 2
    assert [scored(10, 14), scored(1, 2, 3, 12), scored(12, side="paddle"), scored(12, file="/other.py")] == [None] * 4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("x + 2", "x"), "found it 0 times"),
        (("return", "yield"), "found it 2 times"),
        (("x + 1", "x\n+ 2"), "keep its number of lines"),
        (("LIMIT = 3", "LIMIT = 4"), "in no function's body"),
    ],
)
def test_an_edit_that_cannot_be_made_is_an_error(library, tmp_path, edit, message):
    from benchmarks.blind.seeding import SeedingError, seed

    with pytest.raises(SeedingError, match=message):
        seed("toy_library", [edit], str(tmp_path / "copy"))
    assert library.Layer().forward(3) == 16
