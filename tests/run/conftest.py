"""A small case on two copies of the Paddle backend, which starts quickly. It tests the harness around the stacks."""

import shutil
import textwrap

import pytest

from alignment.cli.main import main

CASE = """\
model: {tiny: glm_moe_dsa, num_hidden_layers: 2, num_nextn_predict_layers: 0, index_topk: 6}
data: {length: 13}
train: {steps: 7, indexer_loss_weight: 0.01}
sides:
  left: {backend: paddle}
  right: {backend: paddle}
"""


@pytest.fixture(scope="package")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    (folder / "configs").mkdir()
    (folder / "configs/small.yaml").write_text(CASE)
    with pytest.MonkeyPatch.context() as context:
        context.chdir(folder)
        context.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        assert main(["freeze", "small"]) == 0
    return folder


@pytest.fixture
def project(frozen, tmp_path, monkeypatch):
    """A user's repository with the case `small` and its baseline. Unchanged sides reuse the frozen run's dumps."""
    for name in ("configs", "baselines"):
        shutil.copytree(frozen / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(frozen / "cache"))
    return tmp_path


@pytest.fixture
def patch(project):
    """Write a patch file, and return the arguments that give it to the named sides."""

    def write(body, *sides):
        path = project / f"patch_{'_'.join(sides)}.py"
        path.write_text("def patch(model):\n" + textwrap.indent(textwrap.dedent(body), "    "))
        return [word for side in sides for word in ("--set", f"sides.{side}.patch={path.name}")]

    return write
