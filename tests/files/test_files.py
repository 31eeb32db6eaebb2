import errno
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.errors import AlignError
from alignment.files import MAX_NESTING, parse_json, read_json_object, read_text, write_atomic


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_line_ends_and_colour_read_like_a_clean_file(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(f"\x1b[1;31m层\x1b[0m: 1{newline}b{newline}".encode(encoding))
    assert read_text(tmp_path / "a") == "层: 1\nb\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not valid JSON"),
        (b'{"a": 1', "not valid JSON"),
        (b'{"a": "\xe9"}', "byte 7 is not valid utf-8"),
        (b"[1]", "expected a JSON object, found list"),
        (b"9" * 100_000, "not valid JSON"),
        (b"[" * 1_000_000, "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_names_the_file_and_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(AlignError, match=f"a.json: {message}"):
        read_json_object(tmp_path / "a.json")


def test_limits_are_exact(tmp_path):
    deepest = "[" * MAX_NESTING + "1" + "]" * MAX_NESTING
    assert parse_json(deepest, "here")
    with pytest.raises(AlignError, match="nested deeper"):
        parse_json(f"[{deepest}]", "here")
    (tmp_path / "a").write_text("1234")
    assert read_text(tmp_path / "a", 4) == "1234"
    with pytest.raises(AlignError, match="larger than the limit of 3 bytes"):
        read_text(tmp_path / "a", 3)


@given(st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"\xff\xfe\0\0"]), st.binary(max_size=12))
def test_any_bytes_are_read_or_refused(tmp_path_factory, mark, content):
    path = tmp_path_factory.getbasetemp() / "fuzz.txt"
    path.write_bytes(mark + content)
    try:
        assert "\r" not in read_text(path)
    except AlignError as error:
        assert "save the file as UTF-8" in str(error)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), AlignError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, failure, raised):
    path = tmp_path / "new" / "a"
    write_atomic(path, "old")

    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_atomic(path, b"new")
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])
