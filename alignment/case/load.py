"""Finding a case file, and applying `--set` to it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment import locations
from alignment.case.launch_options import anchor_launch_paths
from alignment.case.recipe_sides import RecipeSide, bind
from alignment.case.schema import Case
from alignment.errors import AlignError, did_you_mean
from alignment.locations import RECIPES
from alignment.recipes.recipe import TRAINERS, Recipe
from alignment.spec.backends import BACKENDS
from alignment.validation import validate
from alignment.yamlio import parse_yaml, read_yaml_mapping


@dataclass(frozen=True)
class LoadedCase:
    path: Path
    case: Case  # with the overrides applied, and its paths absolute
    overrides: tuple[str, ...] = ()
    backend: str | None = None
    alias: str | None = None  # its name in a suite, where the file's own may not be unique
    recipes: dict[str, RecipeSide] = field(default_factory=dict)  # by side
    pair: tuple[str, ...] = ()  # the two recipes as they were typed, where those stand for a case file

    @property
    def name(self) -> str:
        return self.alias or self.path.stem

    @property
    def arguments(self) -> tuple[str, ...]:
        """How the command line names it."""
        return self.pair or (case_argument(self.path),)


def case_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")])


def find_case(name: str) -> Path:
    """A path, or a name in ./configs or else among the bundled cases."""
    if Path(name).is_file():
        return Path(name).absolute()
    if os.sep in name or name.endswith((".yaml", ".yml")):
        raise AlignError(f"{name}: no such case file")
    known = {path.stem: path for root in (locations.bundled(), Path.cwd()) for path in case_files(root / "configs")}
    if name not in known:
        raise AlignError(f"no case named {name!r}{did_you_mean(name, known)}\ncases: {', '.join(sorted(known))}")
    return known[name]


def case_argument(path: Path) -> str:
    """The shortest way to name a case file on the command line."""
    with contextlib.suppress(AlignError):
        if find_case(path.stem) == path:
            return path.stem
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def load_case(name: str | Path, overrides: Sequence[str] = (), backend: str | None = None) -> LoadedCase:
    """`backend` fills in each side that names none."""
    path = find_case(str(name))
    keys = read_yaml_mapping(path)
    if "sides" not in keys and {"train_iters", "micro_batch_size", "max_steps", "model_name_or_path"} & keys.keys():
        raise AlignError(f"{path}: is a trainer's recipe, not a case; give both: align run SWIFT.yaml PADDLE.yaml")
    return _load(keys, path, overrides, backend)


def load_pair(first: str, second: str, overrides: Sequence[str] = ()) -> LoadedCase:
    """The case that two recipes stand for, in either order."""
    files = {Recipe(Path(name)).stack: str(Path(name).absolute()) for name in (first, second)}
    if len(files) < 2:
        raise AlignError(
            f"{first} and {second} are both recipes for {TRAINERS[next(iter(files))]}; give one for each trainer"
        )
    sides = {"torch": {"recipe": files["swift"]}, "paddle": {"recipe": files["paddle"]}}
    # Errors about the case name this path, and the recipes' own paths are sought in its folder.
    where = Path.cwd() / f"{Path(first).name} and {Path(second).name}"
    loaded = _load({"sides": sides}, where, overrides, None)
    return dataclasses.replace(loaded, alias=RECIPES, pair=(first, second))


def _load(keys: dict[str, Any], path: Path, overrides: Sequence[str], backend: str | None) -> LoadedCase:
    # The round trip undoes YAML aliases, through which an override of one side would reach the other.
    raw = json.loads(json.dumps(_string_keys(keys), default=str))
    _anchor_paths(raw, path.parent)
    for override in overrides:
        _apply(raw, override)
    _anchor_paths(raw, Path.cwd())
    case, recipes = bind(validate(Case, raw, f"{path} with --set" if overrides else path), path)
    return LoadedCase(path, _fill_backends(case, backend, path), tuple(overrides), backend, recipes=recipes)


def _string_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _string_keys(item) for key, item in value.items()}
    return [_string_keys(item) for item in value] if isinstance(value, list) else value


def _apply(raw: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    *parents, leaf = keys = dotted.strip().split(".")
    if not equals or not all(keys):
        raise AlignError(f"--set {override}: expected KEY=VALUE, such as train.steps=2")
    sides = raw.get("sides")
    if len(keys) > 1 and keys[0] == "sides" and isinstance(sides, dict) and keys[1] not in sides:
        raise AlignError(f"--set {override}: the case has no side {keys[1]!r}; its sides are {', '.join(sides)}")
    node = raw
    for key in parents:
        if node.get(key) is None:
            node[key] = {}
        node = node[key]
        if not isinstance(node, dict):
            raise AlignError(f"--set {override}: {key} holds a value, not further keys")
    # A file name is text even when it holds a `#` or a `:`, and so is a pattern that YAML would take for an alias.
    is_text = (leaf in ("path", "patch", "python", "recipe") and text not in ("", "null")) or text.startswith("*")
    node[leaf] = text if is_text else _string_keys(parse_yaml(text, f"--set {override}"))


def _anchor_paths(raw: dict[str, Any], base: Path) -> None:
    """Make relative paths absolute. A model or interpreter that is not there may be a hub name or on the PATH."""
    anchor_launch_paths(raw.get("launch"), base)
    sides = list(raw["sides"].values()) if isinstance(raw.get("sides"), dict) else []
    always = [(raw.get("data"), "path"), *((side, key) for side in sides for key in ("patch", "recipe"))]
    if_present = [(raw.get("model"), "path"), *((side, "python") for side in sides)]
    for places, required in ((always, True), (if_present, False)):
        for section, key in places:
            if isinstance(section, dict) and isinstance(section.get(key), str):
                path = base / os.path.expanduser(section[key])  # noqa: PTH111 (never raises)
                if required or section[key].startswith(".") or os.path.exists(path):  # noqa: PTH110 (never raises)
                    section[key] = str(path)


def _fill_backends(case: Case, backend: str | None, path: Path) -> Case:
    if backend and backend not in (choices := [name for name, each in BACKENDS.items() if not each.workflow]):
        raise AlignError(f"--backend {backend}: not one of {', '.join(choices)}")
    open_sides = [name for name, side in case.sides.items() if not side.backend and not side.command]
    named = [side.backend for side in case.sides.values() if side.backend]
    if backend and not open_sides and backend not in named:
        raise AlignError(f"{path}: --backend {backend} contradicts the case, whose sides name {' and '.join(named)}")
    if open_sides and not backend:
        raise AlignError(f"{path}: side {open_sides[0]} names no backend; give it one, or pass --backend")
    filled = {name: case.sides[name].model_copy(update={"backend": backend}) for name in open_sides}
    return case.model_copy(update={"sides": case.sides | filled})
