"""The manual and the code agree: references lead somewhere, commands parse, and the public names are documented."""

import contextlib
import dataclasses
import io
import re
import shlex

import pytest

import alignment
from alignment.case.launch_options import LaunchOptions
from alignment.case.schema import Capture, Case, Data, Side
from alignment.cli.main import _parse
from alignment.spec.job import Parallel, Recipe
from benchmarks.docs_commands import FENCED, PAGES, ROOT, Command, run_page, steps

MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit):
        _parse([*command, "--help"])
    return out.getvalue()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    links = re.findall(r"\]\(([^)#]+)", prose(ROOT / "README.md"))
    assert {str(page.relative_to(ROOT)) for page in PAGES} - {"README.md", *links} == set()


def test_the_code_refers_only_to_pages_and_anchors_that_exist():
    folders = ("alignment", "benchmarks", "configs", "examples", "tests", ".github", ".ci")
    files = [*ROOT.iterdir(), *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    references = {
        (str(path.relative_to(ROOT)), link)
        for path in files
        if path.is_file() and path.suffix != ".pyc" and "released" not in path.parts
        for link in re.findall(r"(?<![\w/])docs/[\w/]+\.md(?:#[\w-]+)?", path.read_text("utf-8", "replace"))
    }
    assert len(references) > 20
    assert [each for each in sorted(references) if not resolves(ROOT / "README.md", each[1])] == []


def test_the_manual_refers_only_to_files_and_modules_that_exist():
    paths = set(re.findall(r"(?<![\w/])(?:alignment|benchmarks|examples|tests)/[\w/]*(?:\.\w+)?", MANUAL))
    modules = re.findall(r"python -m (benchmarks[\w.]+)", MANUAL)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []
    # By their files, since some import a framework.
    for module in {*modules, *re.findall(r"^from (alignment[\w.]+) import", MANUAL, re.MULTILINE)}:
        path = ROOT / module.replace(".", "/")
        assert path.is_dir() or path.with_suffix(".py").is_file(), module


def test_documented_commands_parse():
    lines = [step.line for page in PAGES for step in steps(page) if isinstance(step, Command)]
    documented = [shlex.split(line)[1:] for line in lines if line.startswith("align ")]
    assert len(documented) > 30
    for arguments in documented:
        assert callable(_parse(arguments).execute), arguments


def test_every_command_and_flag_is_documented():
    commands = re.findall(r"^    ([a-z]+)  ", help_of(), re.MULTILINE)
    assert {"run", "diff", "capture"} <= set(commands)
    flags = {
        flag for command in commands for flag in re.findall(r"(?<![\w-])--[\w-]+", help_of(command).split("\n\n")[0])
    }
    assert [command for command in commands if f"align {command}" not in MANUAL] == []
    assert flags - set(re.findall(r"--[\w-]+", MANUAL)) == set()


def test_every_case_key_and_python_name_is_documented():
    names = {name for model in (Case, Side, Data, Capture, LaunchOptions) for name in model.model_fields}
    names |= {field.name for section in (Recipe, Parallel) for field in dataclasses.fields(section)}
    names |= set(alignment.__all__) - {"__version__"}
    assert names - set(re.findall(r"`(\w+)", MANUAL)) == set()


def test_a_page_is_run_in_one_shell_and_a_wrong_status_or_output_is_counted(tmp_path, capsys):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\ncd examples\nexport NAME=made.yaml\n```\n"
        "```yaml\n# made.yaml\nkey: 1\n```\n"
        "```sh\ngrep key \\\n    ../examples/$NAME\nfalse    # exits 1\ntrue    # exits 2\n```\n"
        "```sh\necho 'one   two'\n```\n```text\none two\n```\n```text\none two\nthree\n```\n"
        "```sh\n# Needs a GPU.\nfalse\n```\n"
    )
    assert run_page(page, tmp_path) == 2
    printed = capsys.readouterr().out
    assert re.findall(r"^  (ok|WRONG) ", printed, re.MULTILINE) == ["ok"] * 4 + ["WRONG", "ok", "WRONG"]
    assert printed.endswith("did not print:\nthree\n")
