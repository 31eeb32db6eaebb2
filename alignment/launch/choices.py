"""What the command line chose about launching."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from alignment.case.launch_options import Executor, LaunchOptions, Runtime
from alignment.case.schema import Case
from alignment.errors import AlignError
from alignment.launch.agents.redact import Redactor, assigned_secrets, option_secrets

EVERY_SIDE = "*"


@dataclass(frozen=True)
class LaunchChoices:
    """Paths are absolute. None and () leave the matter to the case."""

    platform: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    hooks: str | None = None
    tuning: int | None = None
    tuning_dir: str | None = None
    container: tuple[tuple[str, str], ...] = ()  # a side's name or EVERY_SIDE, and an image
    runtime: Runtime | None = None
    mounts: tuple[str, ...] = ()
    passthrough: tuple[str, ...] = ()
    nodes: int | None = None  # start workers with srun, on up to this many nodes
    executor: Executor | None = None

    def redactor(self, case: Case, overrides: Sequence[str] = ()) -> Redactor:
        """It knows the secrets of the shell, of the case, of the `--set` overrides and of these choices."""
        tables: list[Mapping[str, str | None]] = [case.launch.env, dict(self.env)]
        tables += [side.env for side in case.sides.values()]
        tables += [secret for side in case.sides.values() for secret in option_secrets(side.options)]
        tables += assigned_secrets(overrides)
        return Redactor(os.environ, *({name: value or "" for name, value in table.items()} for table in tables))

    def arguments(self) -> list[str]:
        """Flags that make the same choices from any folder. They hold the values given to --env, secret or not."""
        single = ("platform", "hooks", "tuning", "tuning_dir", "runtime", "nodes", "executor")
        flags = [(key.replace("_", "-"), getattr(self, key)) for key in single]
        flags += [("env", f"{name}={value}") for name, value in self.env]
        flags += [("container", image if side == EVERY_SIDE else f"{side}={image}") for side, image in self.container]
        flags += [("mount", path) for path in self.mounts]
        flags += [("passthrough", pattern) for pattern in self.passthrough]
        return [f"--{flag}={value}" for flag, value in flags if value is not None]

    def options(self, case: Case) -> LaunchOptions:
        """The case's `launch` section under these choices, but for `env`, a layer of its own, and `container`."""
        keys = ("platform", "hooks", "tuning", "tuning_dir", "runtime", "executor")
        replaced = {key: getattr(self, key) for key in keys}
        update = {key: value for key, value in replaced.items() if value is not None}
        update |= {key: getattr(case.launch, key) + getattr(self, key) for key in ("mounts", "passthrough")}
        return case.launch.model_copy(update=update)

    def image(self, case: Case, name: str) -> str | None:
        given = case.launch.container
        in_case = {EVERY_SIDE: given} if isinstance(given, str) else given
        named = [*in_case.items(), *self.container]
        for side, _ in named:
            if side != EVERY_SIDE and side not in case.sides:
                raise AlignError(f"container: the case has no side {side!r}; its sides are {', '.join(case.sides)}")
        return next((image for side, image in reversed(named) if side in (EVERY_SIDE, name)), None) or None
