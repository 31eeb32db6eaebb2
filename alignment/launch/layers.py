"""The layers of a side's environment, in the order that docs/launch.md gives."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from alignment import locations
from alignment.case.launch_options import LaunchOptions
from alignment.case.schema import Case
from alignment.launch import tuning
from alignment.launch.agents.orders import ARGUMENT_DEFAULTS
from alignment.launch.environment import Environment, matches
from alignment.launch.profiles import Platform, Scope, common, in_scope, load_platform
from alignment.spec.backends import BACKENDS

DETERMINISM = "determinism"
HookVariables = Mapping[str, Mapping[str, str]]  # by the hook's name, in the order that they ran


@dataclass(frozen=True)
class Layers:
    case: Case
    name: str
    options: LaunchOptions
    command_line: Mapping[str, str]
    run_dir: Path
    nodes: int
    in_container: bool

    def switch(self, key: str) -> bool:
        chosen = getattr(self.case.sides[self.name], key)
        return bool(getattr(self.case, key) if chosen is None else chosen)

    @property
    def scopes(self) -> list[Scope]:
        side = self.case.sides[self.name]
        if side.backend is None:  # nobody knows which framework a user's command runs
            scopes = ["all", "torch", "paddle", "megatron"]
        else:
            backend = BACKENDS[side.backend]
            scopes = ["all", backend.framework, backend.like or side.backend]
        tensor_parallel = "megatron" in scopes and side.parallel.tp > 1
        return [*scopes, "megatron_tp"] if tensor_parallel else scopes  # type: ignore[return-value,list-item]

    def resolve(self, platform: Platform, device: str, hooks: HookVariables) -> Environment:
        scopes, side = self.scopes, self.case.sides[self.name]
        environment = self._inherited()
        environment.suggest("platform", in_scope(common().defaults, scopes) | in_scope(platform.defaults, scopes))
        environment.apply("platform", in_scope(platform.env, scopes))
        if defaults := in_scope(platform.argument_defaults, scopes):
            environment.apply("platform", {ARGUMENT_DEFAULTS: json.dumps(defaults, default=str)})
        environment.apply("backend", self._backend(device))
        accurate = str(int(self.switch("use_accuracy_compatible")))
        environment.apply(DETERMINISM, dict.fromkeys(in_scope(common().accuracy, scopes), accurate))
        if self.switch("deterministic_mode"):
            environment.apply(DETERMINISM, in_scope(common().determinism, scopes))
            environment.apply(DETERMINISM, in_scope(platform.determinism, scopes))
        environment.apply("tuning", tuning.variables(self.options, self.name))
        environment.apply("case", {**self.options.env, **side.env})
        for hook, variables in hooks.items():
            environment.apply(f"hook {hook}", variables)
        environment.apply("command line", self.command_line)
        return environment

    def _inherited(self) -> Environment:
        passed = (*common().passthrough, *self.options.passthrough)
        if self.in_container:
            return Environment({name: value for name, value in os.environ.items() if matches(name, passed)}, passed)
        inherited = dict(os.environ)
        if path := _for_workers(inherited.pop("PYTHONPATH", "")):
            inherited["PYTHONPATH"] = path
        return Environment(inherited, (*passed, *common().search_paths))

    def _backend(self, device: str) -> dict[str, str | None]:
        variables = in_scope(common().backend, self.scopes) | {"WANDB_DIR": str(self.run_dir)}
        if device == "cpu" and load_platform("auto").name != "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if self.nodes == 1:
            variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        return variables


def _for_workers(path: str) -> str:
    """A worker starts in another folder, and reaches our package through a link, with nothing that lies beside it."""
    entries = [Path(entry).absolute() for entry in path.split(os.pathsep) if entry]
    return os.pathsep.join(str(entry) for entry in entries if entry.resolve() != locations.PACKAGE.parent)
