"""Hooks: scripts that set a side up before it starts, and hand it variables."""

from __future__ import annotations

from pathlib import Path

from alignment.errors import AlignError, did_you_mean
from alignment.launch.environment import announced
from alignment.launch.side import PreparedSide
from alignment.spec.backends import BACKENDS

BUNDLED = Path(__file__).with_name("backend_hooks")
COMMAND = "command"  # the folder for a side that is a user's command


def find_hooks(folder: str | None, backend: str | None) -> dict[str, Path]:
    """By name, in running order: the user's for every backend, the user's for this one, then the bundled ones."""
    own = backend or COMMAND
    hooks: dict[str, Path] = {}
    if folder:
        root = Path(folder)
        _check_folder(root)
        scripts = [*sorted(root.glob("*.sh")), *_backend_hooks(root / own)]
        hooks = {str(path.relative_to(root)): path for path in scripts}
    return hooks | {f"{own}/{path.name} (bundled)": path for path in _backend_hooks(BUNDLED / own)}


def _backend_hooks(folder: Path) -> list[Path]:
    return [*sorted(folder.glob("*.sh")), *folder.glob("prepare.py")]


def _check_folder(root: Path) -> None:
    if not root.is_dir():
        raise AlignError(f"{root}: no such folder of hooks")
    known = [*BACKENDS, COMMAND]
    for path in root.iterdir():
        if path.is_dir() and path.name not in known and (hint := did_you_mean(path.name, known)):
            raise AlignError(f"{path}: no backend has this name, so these hooks would never run{hint}")


def run_hook(side: PreparedSide, backend: str | None, script: Path, number: int) -> dict[str, str]:
    facts = {
        "ALIGN_SIDE": side.name,
        "ALIGN_BACKEND": backend or COMMAND,
        "ALIGN_PLATFORM": side.platform,
        "ALIGN_PYTHON": side.python,
        "ALIGN_RUN_DIR": str(side.run_dir),
    }
    interpreter = "bash" if script.suffix == ".sh" else side.python
    # A hook that asks a question must read an end of file, not wait for ever.
    argv = ["sh", "-c", 'exec "$@" </dev/null', "sh", interpreter, str(script)]
    mounted = [] if script.is_relative_to(BUNDLED) else [script.parent]
    log = side.run_dir / "hooks" / side.name / f"{number:02}-{script.name}.log"
    return announced(side.call(f"the hook {script}", side.command(argv, side.run_dir, facts, mounted), log))
