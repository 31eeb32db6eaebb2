"""Run the manual's commands as a reader would, and check the exit status and the output of each.

    .venv/bin/python benchmarks/docs_commands.py [PAGE.md ...] [--list] [--keep DIR]

Each page gets a fresh copy of the checkout, in which the lines of its `sh` blocks run in order. The working folder and
the variables carry over from one line to the next. A page says what to expect in these ways:

- A line that ends in `# exits N` must exit with N, and any other with 0.
- A `text` block is output of the page's last command before it, with lines left out. Each of its lines must be there.
- A block that starts with `# Needs ...` is skipped, and listed with that sentence.
- A `yaml` or `python` block that starts with `# NAME.yaml` or `# NAME.py` is saved under that name.

It exits with 1 if a command gave another status or other output.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# The shell's last state goes to the file $1, whatever the command's status is.
SHELL = "trap 'env -0 > \"$1\"' EXIT\n"


class Command(NamedTuple):
    line: str
    status: int
    skipped: str  # the reason; empty for a command that can run


class File(NamedTuple):
    name: str
    text: str


class Output(NamedTuple):
    text: str

    def absent_from(self, log: str) -> list[str]:
        """Spaces do not count, because the width of a column depends on lines that the page may leave out."""
        printed = " ".join(log.split())
        return [line for line in self.text.splitlines() if " ".join(line.split()) not in printed]


def steps(page: Path) -> Iterator[Command | File | Output]:
    for language, block in FENCED.findall(page.read_text(encoding="utf-8")):
        if language in ("yaml", "python") and (named := re.match(r"# (\S+\.(?:yaml|py))\n", block)):
            yield File(named[1], block)
        elif language == "text":
            yield Output(block)
        elif language in ("sh", "bash"):
            needs = re.match(r"# (Needs .*)", block)
            for line in re.sub(r" *\\\n *", " ", block).splitlines():
                if line and not line.startswith("#"):
                    yield _command(line, needs[1] if needs else "")


def _command(line: str, skipped: str) -> Command:
    if line.startswith("./build.sh"):
        skipped = "It installs the environments that this check uses."
    status = re.search(r"# exits (\d+)$", line)
    return Command(re.sub(r" +# .*", "", line), int(status[1]) if status else 0, skipped)


def copy_checkout(folder: Path) -> dict[str, str]:
    """Returns the variables of a shell in the copy, which uses the installed package and its environments."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    envs = Path(os.environ.get("ALIGN_ENVS", ROOT / ".envs")).resolve()
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / ".envs").symlink_to(envs)
    return os.environ | {
        "PWD": str(folder),
        "PATH": f"{sys.prefix}/bin{os.pathsep}{os.environ['PATH']}",
        "ALIGN_ENVS": str(envs),
    }


def run_page(page: Path, folder: Path) -> int:
    """Returns how many statuses and outputs are not as the page says. Each command's output goes to `folder/N.log`."""
    env, state, wrong, printed = copy_checkout(folder / "checkout"), folder / "state", 0, ""
    for number, step in enumerate(steps(page), 1):
        if isinstance(step, File):
            Path(env["PWD"], step.name).write_text(step.text, encoding="utf-8")
        elif isinstance(step, Output):
            if absent := step.absent_from(printed):
                wrong += 1
                print("  WRONG output. The command did not print:", *absent, sep="\n", flush=True)
        elif not step.skipped:
            log, started = folder / f"{number}.log", time.monotonic()
            with log.open("w") as out:
                shell = ["bash", "-c", SHELL + step.line, "bash", str(state)]
                status = subprocess.call(
                    shell, cwd=env["PWD"], env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out
                )
            env = dict(each.split("=", 1) for each in os.fsdecode(state.read_bytes()).split("\0") if each)
            printed = log.read_text(errors="replace").replace(f"{ROOT}/", "")  # as in the checkout itself
            word = "ok" if status == step.status else "WRONG"
            print(f"  {word:5} {time.monotonic() - started:4.0f} s  exit {status}  {step.line}", flush=True)
            if status != step.status:
                wrong += 1
                print(f"The page says {step.status}. The output ended with:\n{printed[-2000:]}")
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="*", type=Path, metavar="PAGE.md", help="default: the whole manual")
    parser.add_argument("--list", action="store_true", help="print the commands, and run none")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each page's copy and logs in this folder")
    args = parser.parse_args()
    if absent := [page for page in args.pages if not page.is_file()]:
        parser.error(f"{absent[0]}: no such page")
    ran, skipped, wrong = 0, 0, 0
    for page in args.pages or PAGES:
        commands = [step for step in steps(page) if isinstance(step, Command)]
        runnable = [command for command in commands if not command.skipped]
        if commands:
            print(os.path.relpath(page), flush=True)
        for command in commands:
            if command.skipped:
                print(f"  skipped: {command.line}  ({command.skipped})")
            elif args.list:
                print(f"  exit {command.status}: {command.line}")
        skipped += len(commands) - len(runnable)
        if runnable and not args.list:
            if args.keep:
                args.keep.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"{page.stem}-", dir=args.keep)).resolve()
            try:
                wrong += run_page(page, folder)
            finally:
                if not args.keep:
                    shutil.rmtree(folder)
            ran += len(runnable)
    print(f"{ran} commands ran, {wrong} statuses or outputs were wrong, {skipped} were skipped")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
