import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]


def test_the_wheel_holds_every_file(tmp_path, git):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = set(wheel.namelist())
    tracked = git(ROOT, "ls-files", "alignment", "configs", "baselines").splitlines()
    wanted = {name if name.startswith("alignment/") else f"alignment/bundled/{name}" for name in tracked}
    assert {"alignment/bundled/configs/glm52.yaml", "alignment/launch/requirements/torch.txt"} <= wanted
    assert wanted - held == set()


@pytest.mark.parametrize("path", [ROOT / "requirements-dev.txt", *sorted(ROOT.glob("alignment/**/requirements/*"))])
def test_requirements_are_names_and_exact_versions(path):
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    assert lines
    assert [line for line in lines if not re.fullmatch(r'[a-z0-9-]+==[\w.]+( ; \w+ == "\w+")?', line)] == []


def test_the_pinned_harness_meets_the_declared_dependencies():
    pinned = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    declared = project["project"]["dependencies"] + project["dependency-groups"]["dev"]
    for requirement in map(Requirement, declared + project["build-system"]["requires"]):
        assert pinned[requirement.name] in requirement.specifier
