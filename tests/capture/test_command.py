"""`align capture` around commands that need no framework."""

import json
import subprocess
import sys

import pytest

from alignment.spec.capture import CaptureOptions


def test_a_command_that_trains_nothing_is_an_error(cli, tmp_path):
    status, _, err = cli("capture", "--out", tmp_path / "dump", "--", sys.executable, "-c", "pass")
    assert (status, "nothing was captured" in err) == (2, True)
    assert not any((tmp_path / "dump").iterdir())


def test_a_missing_program_is_an_error(capture, tmp_path):
    done = capture(tmp_path / "dump", [tmp_path / "absent"])
    assert (done.returncode, "No such file" in done.stderr) == (2, True)


def test_a_process_gets_its_own_sitecustomize_and_nothing_heavy(capture, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWN = True")
    script = "import sys, sitecustomize; print(sitecustomize.OWN, 'numpy' in sys.modules, 'alignment' in sys.modules)"
    done = capture(tmp_path / "dump", [sys.executable, "-c", script], PYTHONPATH=tmp_path / "site")
    assert done.stdout == "True False True\n"


def test_asking_where_a_framework_is_neither_imports_nor_moves_it(capture, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise SystemExit('imported')")
    script = "from importlib.util import find_spec; print(find_spec('torch').origin, find_spec('paddle'))"
    done = capture(tmp_path / "dump", [sys.executable, "-c", script])
    assert done.stdout == f"{tmp_path / 'torch' / '__init__.py'} None\n"


def test_a_used_folder_is_left_alone(cli, tmp_path):
    (tmp_path / "kept").write_text("mine")
    status, _, err = cli("capture", "--out", tmp_path, "--", "true")
    assert (status, "not an empty directory" in err) == (2, True)
    assert [file.name for file in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--steps", "0"], "counted from 1"),
        (["--steps", "3-1"], "ranges such as"),
        (["--ranks", "0-999999999"], "ranges such as"),
        (["--steps", "4", "--last-step", "2"], "the last step is 2"),
        (["--pad-multiple", "0"], "a whole number from 1"),
        (["--isolate", "absent"], "no such directory"),
        (["--names", "absent.json"], "absent.json"),
    ],
)
def test_bad_flags_are_refused_before_the_command_starts(cli, tmp_path, flags, cause):
    status, _, err = cli("capture", "--out", tmp_path / "dump", *flags, "--", "touch", tmp_path / "started")
    assert (status, cause in err) == (2, True)
    assert not any(tmp_path.iterdir())


def test_options_survive_the_environment():
    options = CaptureOptions(
        out="out", reweigh=((1, 0, 0.5),), steps=(1, 3), ranks=(0,), exclude=("*.gate",), names=("megatron",), lift=True
    )
    assert CaptureOptions.from_json(options.to_json()) == options


def test_importing_the_package_is_light():
    script = "import alignment, json, sys; print(json.dumps(list(sys.modules))); alignment.capture_model"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"numpy", "pydantic"} & set(json.loads(done.stdout))
