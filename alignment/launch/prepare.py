"""Resolving how a side will start. Whatever cannot work is refused here, before any worker does."""

from __future__ import annotations

import dataclasses
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from alignment.case.launch_options import LaunchOptions
from alignment.case.schema import Case, Side
from alignment.errors import AlignError
from alignment.launch import setup, slurm, tuning
from alignment.launch.choices import LaunchChoices
from alignment.launch.containers import VISIBLE_DEVICES, Container, runtime_for
from alignment.launch.environment import Environment
from alignment.launch.hooks import find_hooks, run_hook
from alignment.launch.layers import DETERMINISM, Layers
from alignment.launch.profiles import Platform, load_platform
from alignment.launch.side import PreparedSide
from alignment.spec.backends import BACKENDS

__all__ = ["LaunchChoices", "PreparedSide", "prepare_side", "resolve_side"]


def prepare_side(case: Case, name: str, world_size: int, run_dir: Path, choices: LaunchChoices) -> PreparedSide:
    """Resolve the side, and do what must come before its training. Tuning stage 2 raises `tuning.Skipped`."""
    side = resolve_side(case, name, world_size, run_dir, choices)
    tuning.begin(choices.options(case), side)
    return side


def resolve_side(case: Case, name: str, world_size: int, run_dir: Path, choices: LaunchChoices) -> PreparedSide:
    """Run the side's hooks, and settle its interpreter, device and environment."""
    side, options, run_dir = case.sides[name], choices.options(case), run_dir.absolute()
    framework = BACKENDS[side.backend].framework if side.backend else None
    image = choices.image(case, name)
    python = (side.python or "python3") if image else interpreter(side, name, framework)
    nodes = slurm.nodes_used(world_size if framework else 1, choices.nodes or 1)
    hosts = tuple(slurm.allocated_hosts(choices.nodes)[:nodes]) if choices.nodes else ()
    layers = Layers(case, name, options, dict(choices.env), run_dir, nodes, in_container=bool(image))
    platform = load_platform(options.platform)
    tuning.check(options, platform, deterministic=layers.switch("deterministic_mode"))
    hooks: dict[str, dict[str, str]] = {}

    def on(device: str) -> PreparedSide:
        # A platform that was chosen holds on the CPU too; one that was only detected does not.
        profile = load_platform("cpu") if device == "cpu" and options.platform == "auto" else platform
        environment = layers.resolve(profile, device, hooks)
        container = _container(options, image, python, profile, device, run_dir) if image else None
        notes = [*_overridden_determinism(name, environment), *tuning.notes(options, name, side, device)]
        return PreparedSide(
            name, framework, python, device, world_size, profile.name, environment, run_dir, case.timeout,
            container, hosts, notes, options.executor, BACKENDS[side.backend].preload if side.backend else None,
        )  # fmt: skip

    run_dir.mkdir(parents=True, exist_ok=True)
    wants_gpu = side.device == "cuda" or (side.device == "auto" and platform.may_have_devices())
    if side.device == "cuda" and not platform.may_have_devices():
        raise AlignError(f"side {name} asks for device: cuda, and this machine has no GPU (platform {platform.name})")
    hoped = "cuda" if wants_gpu else "cpu"
    hooks_of = (side.backend and BACKENDS[side.backend].like) or side.backend
    for number, (hook, script) in enumerate(find_hooks(options.hooks, hooks_of).items(), 1):
        hooks[hook] = run_hook(on(hoped), side.backend, script, number)
    prepared = on(hoped)
    package = BACKENDS[side.backend].gpu_package if side.backend else ""
    if side.device == "cpu" or (platform.name == "cpu" and not package):
        return prepared
    no_device = "this machine has " + ("no GPU" if platform.name == "cpu" else f"no {platform.name} device")
    if not (shortage := _gpu_shortage(prepared, platform) if wants_gpu else no_device):
        return prepared
    if side.device == "cuda":
        raise AlignError(f"side {name} asks for device: cuda, and {shortage}")
    if package:
        raise AlignError(f"side {name} needs a GPU for {package}, and {shortage}")
    prepared = on("cpu")
    return dataclasses.replace(prepared, notes=[f"{name} runs on the CPU: {shortage}", *prepared.notes])


def interpreter(side: Side, name: str, framework: str | None) -> str:
    """Links are never followed: a virtual environment is known by the path of its interpreter."""
    variable = f"ALIGN_{(framework or '').upper()}_PYTHON"
    if chosen := side.python or os.environ.get(variable):
        if not (found := shutil.which(Path(chosen).expanduser())):
            source = f"sides.{name}.python" if side.python else variable
            raise AlignError(f"{chosen}: no such interpreter ({source})")
        return str(Path(found).absolute())
    if framework is None:
        return sys.executable
    installed = setup.Environment(framework)
    if problem := installed.problem():
        raise AlignError(f"{installed.folder}: {problem}, or name your own interpreter in {variable}")
    return str(installed.python)


def _container(
    options: LaunchOptions, image: str, python: str, platform: Platform, device: str, run_dir: Path
) -> Container:
    runtime = options.runtime or runtime_for(image)
    if not shutil.which(runtime):
        raise AlignError(f"{runtime} is not on the PATH, and a side needs it to run in a container")
    mounts = [run_dir, *map(Path, options.mounts)]
    if missing := [path for path in mounts if not path.exists()]:
        raise AlignError(f"{missing[0]}: no such file or folder to mount")
    if options.tuning and options.tuning_dir:
        Path(options.tuning_dir).mkdir(parents=True, exist_ok=True)
        mounts.append(Path(options.tuning_dir))
    devices = platform.container_arguments(runtime) if device == "cuda" else []
    return Container(runtime, image, python, (*devices, *options.runtime_args), tuple(mounts))


def _gpu_shortage(side: PreparedSide, platform: Platform) -> str | None:
    """Why the side cannot use the GPUs, if it cannot."""
    if side.framework is None:
        return None
    needed = side.world_size // max(1, len(side.hosts))
    try:
        answer = side.probe("devices", side.framework, str(needed))
    except AlignError as error:  # a broken driver can crash or hang the process that asks
        answer = {"names": [], "problem": str(error).removeprefix(f"side {side.name}: ")}
    if len(answer["names"]) >= needed:
        return None
    shortage = f"its {side.framework} sees {len(answer['names'])} of the {needed} GPUs that it needs"
    if answer["problem"]:
        shortage = f"its {side.framework} cannot use the GPU: {side.environment.redactor()(answer['problem'])}"
    variables = side.environment.values()
    hints = [f"{name} is {variables[name]!r}" for name in VISIBLE_DEVICES if name in variables]
    hints += [] if side.container else [f"this user may not open {path}" for path in platform.forbidden()]
    return f"{shortage} ({'; '.join(hints)})" if hints else shortage


def _overridden_determinism(name: str, environment: Environment) -> Iterator[str]:
    for variable, setting in environment.relevant().items():
        earlier = setting.replaced
        while earlier and earlier.layer != DETERMINISM:
            earlier = earlier.replaced
        if earlier and earlier.value != setting.value:
            yield f"{name}: the {setting.layer} overrides {variable}, which align sets to make runs repeatable"
