import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from alignment.compare.judge import judge
from alignment.dump.keys import Key
from alignment.dump.reader import MAX_RECORD_BYTES, open_dump
from alignment.dump.writer import DumpWriter, Label
from alignment.errors import AlignError

DATA, INDEX, MANIFEST = "rank0.00000.safetensors", "rank0.index.jsonl", "manifest.json"
LABEL, ONES = Label(Key(1, 0, "output", "x"), "float32"), np.ones(4, np.float32)
WRITER = """
import os, pathlib, resource, signal, sys, numpy
from alignment.dump.keys import Key
from alignment.dump.writer import DumpWriter, Label
{before}
writer = DumpWriter(pathlib.Path(sys.argv[1]))
for step in range(1, 200):
    writer.add(Label(Key(step, 0, "output", "x"), "float32"), numpy.full(1 << 14, step, "float32"))
{after}
writer.finish(dict())
"""


@pytest.fixture
def dump(tmp_path, write_dump):
    return write_dump(tmp_path / "a")


def overwrite_x(dump, value):
    """The last element of x lies just before the loss."""
    with (dump / DATA).open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(np.float32(value).tobytes())


def rot(dump, value, reseal):
    """Change a value as a failing disk does, leaving the file's times as the manifest has them."""
    overwrite_x(dump, value)
    stat = (dump / DATA).stat()
    reseal(
        dump, files=[{"name": DATA, "bytes": stat.st_size, "mtime_ns": stat.st_mtime_ns, "ctime_ns": stat.st_ctime_ns}]
    )


@pytest.mark.parametrize(
    ("before", "after", "status", "said"),
    [
        ("", "os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, ""),
        ("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)", "", -signal.SIGKILL, ""),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))", "", 1, "cannot write: File too large"),
    ],
    ids=["killed in training", "killed in finishing", "no room"],
)
def test_a_writer_that_is_cut_off_leaves_an_incomplete_dump(tmp_path, before, after, status, said):
    command = [sys.executable, "-c", WRITER.format(before=before, after=after), tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, said in process.stderr) == (status, True)
    with pytest.raises(AlignError, match="incomplete dump: rank 0 did not finish"):
        open_dump(tmp_path)


def test_an_abandoned_dump_cannot_be_finished(tmp_path):
    writer = DumpWriter(tmp_path)
    writer.add(LABEL, ONES)
    writer.abandon()
    for action in (lambda: writer.add(LABEL, ONES), lambda: writer.finish({})):
        with pytest.raises(AlignError, match="closed"):
            action()
    assert not (tmp_path / MANIFEST).exists()


def test_a_second_writer_is_refused_and_does_no_harm(tmp_path):
    first = DumpWriter(tmp_path)
    first.add(LABEL, ONES)
    for action in (lambda: first.finish({}), lambda: open_dump(tmp_path, verify=True)):
        with pytest.raises(AlignError, match="already holds a dump"):
            DumpWriter(tmp_path)
        action()


def test_a_dump_without_tensors_is_refused(tmp_path):
    DumpWriter(tmp_path).finish({})
    with pytest.raises(AlignError, match="holds no tensors"):
        open_dump(tmp_path)


@pytest.mark.parametrize("name", [DATA, INDEX, MANIFEST])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, path.stat().st_size - 4)])
def test_a_missing_or_truncated_file_is_named(dump, name, harm):
    harm(dump / name)
    with pytest.raises(AlignError, match=name):
        open_dump(dump)


def test_a_file_truncated_while_it_is_open_is_named(dump):
    tensor = open_dump(dump).tensors[LABEL.key]
    os.truncate(dump / DATA, 100)
    with pytest.raises(AlignError, match=f"{DATA}: truncated"):
        tensor.read()


def test_a_plain_diff_rehashes_a_file_that_was_written_to(dump, tmp_path, write_dump, cli):
    overwrite_x(dump, 5)
    ended = cli("diff", write_dump(tmp_path / "b"), dump)
    assert (ended.status, f"{DATA}: corrupted: x" in ended.err) == (2, True)


def test_a_copy_opens_and_is_rehashed_although_it_keeps_its_times(dump, tmp_path):
    assert len(open_dump(shutil.copytree(dump, tmp_path / "sound")).tensors) == 2
    copy = shutil.copytree(dump, tmp_path / "spoilt")
    overwrite_x(copy, 5)
    shutil.copystat(dump / DATA, copy / DATA)
    manifest = json.loads((copy / MANIFEST).read_text())
    manifest["files"][0]["ctime_ns"] -= 10**9  # the copy was made a second later, not within one tick of the clock
    (copy / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(AlignError, match="corrupted"):
        open_dump(copy)


def test_silent_rot_under_matching_digests_takes_verify(dump, tmp_path, write_dump, reseal, cli):
    rot(dump, 5, reseal)
    other = write_dump(tmp_path / "b")
    assert cli("diff", other, dump).status == 0  # what was computed did agree
    ended = cli("diff", other, dump, "--verify")
    assert (ended.status, "corrupted" in ended.err) == (2, True)


@pytest.mark.parametrize(("theirs", "rotten"), [(4.000001, 5), (4.000001, np.nan), (5, 5)])
def test_silent_rot_is_neither_a_divergence_nor_equal_bits(dump, tmp_path, write_dump, reseal, theirs, rotten):
    rot(dump, rotten, reseal)
    with pytest.raises(AlignError, match="corrupted"):
        judge(open_dump(write_dump(tmp_path / "b", (1, 2, 3, theirs))), open_dump(dump))


def test_verify_does_not_pass_what_it_cannot_hash(dump, reseal):
    reseal(dump, (dump / INDEX).read_bytes().replace(b"xxh3:", b"other:"))
    with pytest.raises(AlignError, match="unknown algorithm"):
        open_dump(dump, verify=True)


@pytest.mark.parametrize("name", [f"../b/{DATA}", "{b}/" + DATA, "..", "", "link", "pipe"])
def test_a_manifest_cannot_point_outside_its_dump(dump, tmp_path, write_dump, reseal, name):
    other = write_dump(tmp_path / "b")
    (dump / "link").symlink_to(other / DATA)
    os.mkfifo(dump / "pipe")
    (item,) = json.loads((other / MANIFEST).read_text())["files"]
    reseal(dump, files=[item | {"name": name.format(b=other)}])
    with pytest.raises(AlignError, match="points outside the dump"):
        open_dump(dump)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"at": 1 << 20}, "outside the file"),
        ({"at": -4}, "not a list of sizes"),
        ({"file": 7}, "malformed"),
        ({"shape": [0, 10**30]}, "exceeds the limit"),
        ({"shape": [1] * 100}, "exceeds the limit"),
        ({"kind": "other"}, "bad record"),
        ({"name": "\ud800"}, "bad record"),
        ({"micro": ""}, "not a list of sizes"),
        ({"native": "x" * MAX_RECORD_BYTES}, "longer than the limit"),
    ],
)
def test_a_faulty_record_is_refused(dump, reseal, changes, message):
    record = json.loads((dump / INDEX).read_text().splitlines()[0])
    reseal(dump, json.dumps(record | changes).encode())
    with pytest.raises(AlignError, match=message):
        open_dump(dump)


def test_deep_nesting_is_refused(dump, reseal):
    reseal(dump, b"[" * 50_000)
    with pytest.raises(AlignError, match="malformed"):
        open_dump(dump)
    (dump / MANIFEST).write_text("[" * 1_000_000)
    with pytest.raises(AlignError, match="nested deeper"):
        open_dump(dump)


def test_half_a_surrogate_pair_is_refused(dump, reseal):
    reseal(dump, info={"side": "\ud800"})
    with pytest.raises(AlignError, match="not a Unicode character"):
        open_dump(dump)


def test_a_path_that_is_not_utf8_still_gives_a_result(tmp_path, write_dump, cli):
    dump = write_dump(tmp_path / os.fsdecode(b"caf\xe9"))
    ended = cli("diff", dump, shutil.copytree(dump, tmp_path / "copy"), "--json")
    assert (ended.status, ended.json["sides"]["A"]["info"]["side"]) == (0, "caf?")


def test_a_later_format_version_is_named(dump, reseal):
    reseal(dump, version=4)
    with pytest.raises(AlignError, match="format version 4; this release reads 1 to 3"):
        open_dump(dump)
