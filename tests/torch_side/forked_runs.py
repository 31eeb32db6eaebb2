"""What the checks in torch's interpreter share: the job, and runs of it in forked processes."""

import contextlib
import dataclasses
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from alignment.dump.reader import open_dump
from alignment.errors import AlignError
from alignment.spec.job import Job
from alignment.worker.main import run

JOB_FILE = Path(sys.argv[1])
JOB = Job.load(JOB_FILE)


def forked(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def new_folder():
    return Path(tempfile.mkdtemp(dir=JOB_FILE.parent))


def trained(**changes):
    job = dataclasses.replace(JOB, out=str(new_folder() / "dump"), **changes)
    forked(run, job)
    return open_dump(Path(job.out))


def assert_same_bits(*dumps):
    """In the second step, which has inherited whatever differed in the first."""
    a, b = ({k: t.digest for k, t in dump.tensors.items() if k.step == 2 and k.kind != "weight"} for dump in dumps)
    differing = [str(key) for key in a | b if a.get(key) != b.get(key)]
    assert len(a) > 500 and not differing, differing[:10]


@contextlib.contextmanager
def refused(*words):
    try:
        yield
    except AlignError as error:
        assert all(word in str(error) for word in words), str(error)
    else:
        raise AssertionError("nothing was refused")
