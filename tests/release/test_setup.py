import sys
from pathlib import Path

from alignment.cli.main import main
from alignment.launch import python312, setup
from alignment.launch.setup import Environment


def test_a_second_run_installs_nothing_until_the_pins_change(envs, imported, write_wheel, tmp_path, capsys):
    assert "run `align setup`" in Environment("torch").problem()
    assert main(["setup"]) == 0
    assert (imported(), Environment("torch").problem()) == ("released", None)
    assert list(envs.glob("paddle/lib/*/site-packages/paddlepaddle/__pycache__/*.pyc"))
    capsys.readouterr()
    write_wheel(tmp_path / "index", "mcore-bridge", "1.1", "ORIGIN = 'newer'")
    (setup.REQUIREMENTS / "torch.txt").write_text("mcore-bridge==1.1\n")
    assert main(["setup"]) == 0
    assert "paddle: up to date" in capsys.readouterr().err
    assert imported() == "newer"


def test_an_install_that_stopped_is_done_again(envs, imported, capsys):
    assert main(["setup", "--only", "torch"]) == 0
    (setup.REQUIREMENTS / "torch.txt").write_text("mcore-bridge==1.0\nabsent==1.0\n")
    assert main(["setup", "--only", "torch"]) == 2
    assert "absent" in capsys.readouterr().err
    assert "did not finish" in Environment("torch").problem()
    (Environment("torch").site_packages / "mcore_bridge/__init__.py").unlink()
    (setup.REQUIREMENTS / "torch.txt").write_text("mcore-bridge==1.0\n")
    assert main(["setup", "--only", "torch"]) == 0
    assert imported() == "released"


def test_a_side_with_its_own_interpreter_is_skipped(envs, monkeypatch):
    monkeypatch.setenv("ALIGN_TORCH_PYTHON", sys.executable)
    assert main(["setup"]) == 0
    assert ((envs / "torch").exists(), (envs / "paddle").exists()) == (False, True)


def test_a_folder_that_is_no_environment_is_left_alone(envs):
    (envs / "torch").mkdir(parents=True)
    (envs / "torch/notes.txt").write_text("mine")
    assert main(["setup"]) == 2
    assert (envs / "torch/notes.txt").read_text() == "mine"


def test_an_outdated_pinned_environment_is_neither_kept_quietly_nor_replaced(pin, fork, imported, capsys):
    pin(f"mcore-bridge={fork.path}@{fork.old}")
    (setup.REQUIREMENTS / "torch.txt").write_text("mcore-bridge==1.1\n")
    assert main(["setup"]) == 2
    assert "run `align pin` again" in capsys.readouterr().err
    assert imported() == "old"


def test_python_is_found_behind_a_failing_pyenv_shim(tmp_path, monkeypatch):
    real = Path(setup.base_python()).resolve()
    shim, hidden = tmp_path / "shims/python3.12", tmp_path / "versions/3.12.9/bin/python3.12"
    shim.parent.mkdir()
    shim.write_text("#!/bin/sh\nexit 127\n")
    shim.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(shim))
    monkeypatch.setenv("PATH", str(shim.parent))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    assert python312.find(str(shim), tmp_path / "fetched") is None
    hidden.parent.mkdir(parents=True)
    hidden.symlink_to(real)
    assert Path(python312.find(str(shim), tmp_path / "fetched")).resolve() == real
