"""What the command line chose about launching."""

from __future__ import annotations

from dataclasses import dataclass

from alignment.case.launch_options import LaunchOptions, Runtime
from alignment.case.schema import Case
from alignment.errors import AlignError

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

    def options(self, case: Case) -> LaunchOptions:
        """The case's `launch` section under these choices, with `container` by side. `env` is a layer of its own."""
        launch = case.launch
        replaced = {key: getattr(self, key) for key in ("platform", "hooks", "tuning", "tuning_dir", "runtime")}
        update = {key: value for key, value in replaced.items() if value is not None}
        update |= {key: getattr(launch, key) + getattr(self, key) for key in ("mounts", "passthrough")}
        named = {EVERY_SIDE: launch.container} if isinstance(launch.container, str) else launch.container
        images: dict[str, str] = {}
        for side, image in (*named.items(), *self.container):
            if side != EVERY_SIDE and side not in case.sides:
                raise AlignError(f"container: the case has no side {side!r}; its sides are {', '.join(case.sides)}")
            images |= dict.fromkeys(case.sides if side == EVERY_SIDE else [side], image)
        return launch.model_copy(update={**update, "container": images})
