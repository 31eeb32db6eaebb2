import json
from typing import NamedTuple

import pytest
from hypothesis import settings

from alignment.cli.main import main
from alignment.launch.parents import warm_parents

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


class Exit(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test without the `stack` marker finds no framework, as under `./build.sh quick` on a new machine."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("stack"):
            patch.setenv("ALIGN_ENVS", "/only-tests-marked-stack-have-frameworks")
            for framework in ("TORCH", "PADDLE"):
                patch.delenv(f"ALIGN_{framework}_PYTHON", raising=False)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def shared_parents():
    """Every run that a test makes in this process is forked from the same parents."""
    with warm_parents():
        yield


@pytest.fixture
def cli(capsys):
    """The `align` command, in this process."""

    def call(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return Exit(status, *capsys.readouterr())

    return call
