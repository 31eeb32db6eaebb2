"""Kill `align run` and `align freeze` at random moments, and look for a false pass or a damaged baseline.

python benchmarks/kills.py [--kills 50] [--case glm45_air] [--seed 0] [--executor process]

Half of the kills strike `align run`: a third of those while the frameworks are being imported, and the rest between the
first dump's first file and the end. The other half strike `align freeze --tensors` after its run, while it replaces an
older baseline. Each is a SIGKILL of the harness, of its workers, of both or of the parents alone, or a SIGTERM or
SIGINT of the harness. One that comes too late is not counted. After each:

- a dump is either refused, or equal bit for bit to that of an undisturbed run;
- no pass was saved or returned unless both dumps are whole;
- the baseline is the old one, byte for byte, or the whole new one;
- no process is left, parents included.

At the end, a freeze and a run must pass among the leftovers.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from alignment import locations
from alignment.baseline.file import read_baseline
from alignment.baseline.store import Store
from alignment.compare.diff import diff_dumps
from alignment.dump.reader import open_dump
from alignment.errors import AlignError
from alignment.result import RESULT_FILE, Result
from alignment.yamlio import read_yaml_mapping

# A signal, and whom it is sent to: a lost node, the OOM killer's three choices, a scheduler, and Ctrl-C.
BLOWS = [
    (signal.SIGKILL, "everything"),
    (signal.SIGKILL, "the workers"),
    (signal.SIGKILL, "the parents"),
    (signal.SIGKILL, "the harness"),
    (signal.SIGTERM, "the harness"),
    (signal.SIGINT, "the harness"),
]
# Every process of a command inherits this variable, and so is found even after it has lost its parent.
MARK = "ALIGN_KILLS_FOLDER"


class Violation(Exception):
    """A kill left something that it never may."""


class TooLate(Exception):
    """Whatever was to be struck had already ended, so this was no kill."""


@dataclass
class Command:
    """A command whose window of danger opens when a file that matches `opening` appears in `folder`."""

    words: Sequence[object]
    folder: Path
    opening: str
    window: float = 0.0
    kills_with_parents: int = 0  # those that came while a framework was imported and waiting, or being imported

    @contextlib.contextmanager
    def _opened(self) -> Iterator[psutil.Popen]:
        known = set(self.folder.glob(self.opening))
        command = [sys.executable, "-m", "alignment", *map(str, self.words)]
        env = {**os.environ, MARK: str(self.folder)}
        with (
            (self.folder / "log").open("w") as log,
            psutil.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=subprocess.STDOUT) as process,
        ):
            while process.poll() is None and not set(self.folder.glob(self.opening)) - known:
                time.sleep(0.01)
            yield process

    def finish(self) -> None:
        """Run it undisturbed, which also measures the window."""
        with self._opened() as process:
            start = time.monotonic()
        self.window = time.monotonic() - start
        if process.returncode:
            raise SystemExit(f"align {self.words[0]} failed undisturbed:\n{(self.folder / 'log').read_text()}")
        if self._processes():
            raise SystemExit(f"align {self.words[0]} left processes behind, undisturbed")

    def _processes(self) -> list[psutil.Process]:
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get(MARK) == str(self.folder)]

    def kill(self, rng: random.Random, blow: tuple[signal.Signals, str]) -> int:
        """Strike within the window, wait until every process has gone, and return the exit status."""
        number, whom = blow
        with self._opened() as process:
            time.sleep(delay := rng.uniform(0, self.window))
            if process.poll() is not None:
                self.window = delay
                raise TooLate
            workers = [each for each in self._processes() if each.pid != process.pid]
            parents = list(filter(_is_parent, workers))
            victims = {"everything": [process, *workers], "the workers": workers, "the parents": parents}
            if not (struck := victims.get(whom, [process])):
                raise TooLate
            for victim in struck:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.send_signal(number)
        self.kills_with_parents += bool(parents)
        deadline = time.monotonic() + 30
        while (survivors := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        if survivors:
            for survivor in survivors:
                survivor.kill()
            raise Violation(f"{len(survivors)} processes outlived the run")
        return process.returncode


def _is_parent(process: psutil.Process) -> bool:
    """Whether workers are forked from it. They have the same command line as it has."""
    try:
        words, above = process.cmdline(), process.parent()
        return len(words) > 1 and words[1].endswith("parent.py") and above is not None and above.cmdline() != words
    except psutil.NoSuchProcess:
        return False


def is_whole(dump: Path, truth: Path) -> bool:
    """False if a plain diff refuses `dump`. One that it accepts must have every bit of the undisturbed run's."""
    try:
        open_dump(dump)
    except AlignError:
        return False
    if diff_dumps(open_dump(truth), open_dump(dump, verify=True)).verdict != "bitwise":
        raise Violation(f"{dump} looks whole and is not")
    return True


class Trial:
    def __init__(self, folder: Path, case: str, executor: str) -> None:
        self.folder, self.path, self.truth = folder, folder / "case.yaml", folder / "truth"
        self.case = read_yaml_mapping(locations.bundled() / "configs" / f"{case}.yaml")
        self.store = Store.beside(self.path)
        words = ["run", self.path, "--no-baseline", "--fresh", "--out", folder / "out", "--executor", executor]
        self.start = Command(words, folder, "out/inputs")
        self.capture = Command(words, folder, "out/*/dump/rank0.index.jsonl")
        self.freeze = Command(
            ["freeze", self.path, "--tensors", "--executor", executor], folder, f"runs/case/[0-9]*/{RESULT_FILE}"
        )

    def prepare(self) -> None:
        """The baseline that a freeze replaces has one step, and the new one two, so that they can be told apart."""
        self._set_steps(1)
        self.freeze.finish()
        self.old = self.store.lifted.read_bytes()
        self._set_steps(2)
        self.start.finish()
        shutil.rmtree(self.folder / "out")
        self.capture.finish()
        self.start.window = max(self.start.window - self.capture.window, 1.0)
        (self.folder / "out").rename(self.truth)
        self.freeze.finish()
        self.new = read_baseline(self.store.lifted).sides

    def _set_steps(self, steps: int) -> None:
        train = self.case.get("train", {}) | {"steps": steps}
        self.path.write_text(json.dumps(self.case | {"train": train, "prove_determinism": False}))

    def kill_capture(self, rng: random.Random) -> str:
        out = self.folder / "out"
        shutil.rmtree(out, ignore_errors=True)
        status = rng.choice([self.start, self.capture, self.capture]).kill(rng, rng.choice(BLOWS))
        whole = [is_whole(out / side / "dump", self.truth / side / "dump") for side in self.case["sides"]]
        saved = (out / RESULT_FILE).exists() and Result.load(out).passed
        if (saved or status == 0) and not (saved and all(whole)):
            raise Violation("a run that was cut off passed")
        return "capture: the run had finished" if saved else f"capture: no pass, {sum(whole)} of 2 dumps whole"

    def kill_freeze(self, rng: random.Random) -> str:
        shutil.rmtree(self.store.folder, ignore_errors=True)
        self.store.folder.mkdir()
        self.store.lifted.write_bytes(self.old)
        status = self.freeze.kill(rng, rng.choice([blow for blow in BLOWS if blow[1] in ("everything", "the harness")]))
        for kept in self.store.folder.glob("tensors/*/[!.]*"):
            if not is_whole(kept, self.truth / kept.name / "dump"):
                raise Violation(f"{kept} is incomplete")
        if status and self.store.lifted.read_bytes() == self.old:
            return "freeze: the old baseline stands"
        if read_baseline(self.store.lifted).sides != self.new:
            raise Violation("the baseline is neither the old one nor the new")
        return "freeze: the new baseline is whole"

    def recover(self) -> None:
        """Nothing that the kills left behind may stand in the way of the next freeze and run."""
        self.freeze.finish()
        Command(["run", self.path], self.folder, self.freeze.opening).finish()


def main() -> int:
    parser = argparse.ArgumentParser(description="Kill runs and freezes at random moments. Exits 1 on any violation.")
    parser.add_argument("--kills", type=int, default=50, help="half in capture, half in freezing")
    parser.add_argument("--case", default="glm45_air", help="a bundled lifted case")
    parser.add_argument("--executor", choices=("fork", "process"), default="fork")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scratch", help="where the runs go (default: the temporary directory)")
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or in a background job the runs would ignore SIGINT
    rng, outcomes = random.Random(args.seed), Counter[str]()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        trial = Trial(Path(folder).resolve(), args.case, args.executor)
        trial.prepare()
        while (number := outcomes.total()) < args.kills:
            try:
                outcome = (trial.kill_capture if number < args.kills / 2 else trial.kill_freeze)(rng)
            except TooLate:
                continue
            except (Violation, AlignError, FileNotFoundError) as error:
                outcome = f"VIOLATION: {error}"
            outcomes[outcome] += 1
            print(f"{number + 1}/{args.kills}  {outcome}", file=sys.stderr, flush=True)
        trial.recover()
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:4}  {outcome}")
    with_parents = sum(command.kills_with_parents for command in (trial.start, trial.capture, trial.freeze))
    print(f"{with_parents:4}  of these kills came while a parent process was alive")
    if args.executor == "fork" and not with_parents:
        raise SystemExit("no kill met the fork executor")
    return int(any(outcome.startswith("VIOLATION") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
