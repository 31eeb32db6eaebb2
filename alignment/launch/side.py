"""One side's launch as a resolved value: the same for local, container and Slurm runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.case.launch_options import Executor
from alignment.errors import AlignError
from alignment.files import parse_json, write_atomic
from alignment.launch.agents.probe import ANSWER
from alignment.launch.containers import Container
from alignment.launch.environment import Environment, announced
from alignment.launch.processes import Command, started, tail
from alignment.spec.backends import Preload


@dataclass(frozen=True)
class PreparedSide:
    name: str
    framework: str | None  # None for a user's command
    python: str
    device: str  # cpu or cuda
    world_size: int
    platform: str
    environment: Environment
    run_dir: Path
    timeout: float  # seconds of silence that a hook or a probe is allowed
    container: Container | None
    hosts: tuple[str, ...]  # Slurm's names for the nodes that it runs on; none for a local run
    notes: list[str]
    executor: Executor
    preload: Preload | None  # None for a user's command

    @property
    def recorded(self) -> dict[str, str]:
        """The variables that were set or that matter, without secrets, ports or the run directory."""
        image = {"ALIGN_CONTAINER": self.environment.redactor()(self.container.image)} if self.container else {}
        return self.environment.recorded(self.run_dir) | image

    def command(
        self, argv: Sequence[str], cwd: Path, extra_env: Mapping[str, str], paths: Iterable[Path] = ()
    ) -> Command:
        """`argv` in this side's environment, and in its container, which is then given `paths`."""
        command = Command(list(argv), {**self.environment.values(), **extra_env}, cwd)
        return self.container.wrap(command, paths) if self.container else command

    def call(self, what: str, command: Command, log: Path | None = None) -> str:
        """Run a helper to its end. Returns its standard output, which alone may still hold secrets."""
        with started(command) as process:
            status = process.wait(self.timeout)
            stdout, output = process.stdout(), process.output()
        output = self.environment.redactor(announced(stdout))(output)
        if log and output:
            write_atomic(log, output)
        if status != 0:
            problem = f"printed nothing for {self.timeout:g} s" if status is None else f"exited with status {status}"
            raise AlignError(f"side {self.name}: {what} {problem}{tail(output)}")
        return stdout

    def probe(self, *question: str) -> Any:
        """Ask the side's interpreter; agents/probe.py has the questions."""
        what = f"{self.python}, asked for its {question[0]},"
        argv = [self.python, "-m", "alignment.launch.agents.probe", *question]
        answer = self.call(what, self.command(argv, self.run_dir, {})).rpartition(ANSWER)[2]
        return parse_json(answer.partition("\n")[0], f"side {self.name}: the answer of {self.python}")
