import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.errors import AlignError
from alignment.files import check_nesting
from alignment.yamlio import MAX_YAML_BYTES, parse_yaml, read_yaml_mapping


def chain(link, length):
    """Anchors a0, a1, ..., each built by `link` from an alias of the one before."""
    return "a0: &a0 {k: 1}\n" + "".join(f"a{n}: &a{n} {link(f'*a{n - 1}')}\n" for n in range(1, length))


def test_exponents_are_numbers():
    assert parse_yaml("[1e-6, 1.0e6, -2E+3, .5e1, '1e-6', e5]", "here") == [1e-6, 1e6, -2e3, 5, "1e-6", "e5"]


def test_ordinary_aliases_and_merges_work():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "here")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: not valid YAML: key 'a' appears twice"),
        ("a: [1\nb: 2", "line 2: not valid YAML"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("a: 2026-13-45", "not valid YAML"),
        ("a: !!map [1]", "not valid YAML"),
        ("a: !!set 1", "not valid YAML"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
        ("a: " + "1:" * 400 + "1.0", "not valid YAML"),
        ("a: &a [*a]", "expands to more than"),
        (chain(lambda alias: f"[{', '.join([alias] * 9)}]", 30), "expands to more than"),
        (chain(lambda alias: f"{{<<: [{alias}, {alias}]}}", 60), "expands to more than"),
        (chain(lambda alias: "[" * 50 + alias + "]" * 50, 40), "nested deeper"),
        ("a: " + "[" * 100_000, "nested deeper"),
        ("#" * (MAX_YAML_BYTES + 1), "larger than the limit"),
        ("", "found nothing"),
        ("- a", "found list"),
    ],
    ids=lambda text: text[:24],
)
def test_bad_yaml_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(AlignError, match=f"a.yaml.*{message}"):
        read_yaml_mapping(tmp_path / "a.yaml")


TAGS = [f"!!{name} " for name in ["int", "float", "bool", "map", "seq", "set", "omap", "pairs", "binary", "timestamp"]]
TOKENS = [
    *TAGS,
    *"[]{},'\"\\\n=~|_.1a",
    ": ",
    "- ",
    "? ",
    "&a ",
    "*a ",
    "<<: ",
    "1e5",
    "0x",
    "2026-01-01",
    "---\n",
    "%",
]


@settings(max_examples=int(os.environ.get("ALIGN_FUZZ_EXAMPLES", 400)))
@given(st.lists(st.sampled_from(TOKENS), max_size=8).map("".join))
def test_any_text_is_parsed_or_refused(text):
    try:
        check_nesting(parse_yaml(text, "here"), "too deep")
    except AlignError as error:
        assert str(error).startswith("here")
