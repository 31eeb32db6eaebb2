"""Whatever is wrong with a dump, comparing it ends in a result or an AlignError. ALIGN_FUZZ_EXAMPLES runs more."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.compare.diff import diff_dumps
from alignment.dump.checkpoint import file_tensors
from alignment.dump.reader import open_dump
from alignment.errors import AlignError

SOUND = Path(__file__).parent / "data" / "version1"
fuzz = settings(max_examples=int(os.environ.get("ALIGN_FUZZ_EXAMPLES", 120)))
atoms = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        2,
        3,
        1032,
        2**40,
        10**30,
        0.5,
        float("nan"),
        "",
        "\0",
        "\ud800",
        "..",
        "choice",
        "loss",
        "bool",
        "I8",
    ]
)
values = atoms | st.lists(atoms, max_size=3) | st.dictionaries(st.text(max_size=2), atoms, max_size=2)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(data, document):
    options = list(places(document))
    parent, key = options[data.draw(st.integers(0, len(options) - 1))]
    if data.draw(st.integers(0, 5)):
        parent[key] = data.draw(values)
    else:
        del parent[key]
    return document


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    return lambda: shutil.copytree(SOUND, folder, dirs_exist_ok=True)


def compare(path, verify=False):
    try:
        result = diff_dumps(open_dump(SOUND), open_dump(path, verify=verify))
    except AlignError:
        return "refused"
    assert json.loads(result.model_dump_json())["verdict"] == result.verdict
    return result.verdict


@fuzz
@given(st.data())
def test_mutated_manifests(fresh, data):
    path = fresh() / data.draw(st.sampled_from(["manifest.json", "manifest.rank1.json"]))
    path.write_text(json.dumps(mutate(data, json.loads(path.read_text()))))
    assert compare(path.parent) in ("refused", "error", "bitwise")


@fuzz
@given(st.data())
def test_mutated_records(fresh, reseal, data):
    path = fresh()
    records = mutate(data, [json.loads(line) for line in (path / "rank0.index.jsonl").read_text().splitlines()])
    reseal(path, "\n".join(map(json.dumps, records)).encode())
    if compare(path) == "bitwise":
        sound = open_dump(SOUND).tensors
        for key, tensor in open_dump(path).tensors.items():
            assert not tensor.has_values or tensor.read().tolist() == sound[key].read().tolist()


@fuzz
@given(st.data())
def test_mutated_headers(fresh, data):
    path = fresh() / "rank0.00000.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(mutate(data, json.loads(content[8:end]))).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    with contextlib.suppress(AlignError):
        pieces = [tensor.pieces[0].storage.read(0, tensor.size) for tensor in file_tensors(path).values()]
        assert b"".join(piece.tobytes() for piece in pieces) == content[end:]


@fuzz
@given(st.sampled_from(sorted(file.name for file in SOUND.glob("rank*"))), st.integers(1, 28), st.integers(1, 255))
def test_any_changed_byte_of_data_or_index_is_refused(fresh, name, from_end, mask):
    path = fresh() / name
    content = bytearray(path.read_bytes())
    content[-from_end] ^= mask
    path.write_bytes(content)
    assert compare(path.parent) == "refused"
