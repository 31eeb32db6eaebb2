"""The manual's links lead somewhere, and its commands parse."""

import re
import shlex
from pathlib import Path

import pytest

from alignment.cli.main import _parse

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# What a shell would replace.
EXPANSIONS = {"$stage": "1"}


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def commands(page):
    """The arguments of each `align` in a shell block, and in inline code that has a `--set`."""
    lines = re.findall(r"`(align \w+ [^`]*--set [^`]+)`", prose(page))
    for language, block in FENCED.findall(page.read_text()):
        joined = block.replace("\\\n", " ").splitlines()
        if language in ("sh", "bash"):
            lines += joined
        elif language == "console":
            lines += [line for line in joined if line.startswith("$ ")]
    for line in lines:
        if found := re.search(r"(?:^|\.venv/bin/|\$ |&& )align (.+)", line.strip()):
            yield [EXPANSIONS.get(word, word) for word in shlex.split(found[1], comments=True)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_documented_commands_parse():
    documented = [arguments for page in PAGES for arguments in commands(page)]
    assert len(documented) > 30
    for arguments in documented:
        assert callable(_parse(arguments).execute), arguments
