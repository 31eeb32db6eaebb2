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
