"""`probe devices FRAMEWORK COUNT` and `probe packages`: ask a side's interpreter, and print the answer as JSON."""

from __future__ import annotations

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from alignment.launch.agents import gpus

ANSWER = "align-probe: "


def locate(module: str) -> Path | None:
    """Where `import module` leads, by the import system's own search but without running the module."""
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:
        return None
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).resolve()
    return Path(spec.origin).resolve() if spec.origin else None


def installs(module: str, distributions: tuple[str, ...]) -> list[dict[str, Any]]:
    """Every install of `module` on the path. `own` marks those of the interpreter's own environment."""
    from importlib.metadata import distributions as find
    from urllib.parse import unquote, urlparse

    found = []
    for install in (install for name in distributions for install in find(name=name)):
        site = Path(str(install.locate_file(""))).resolve()
        origin = json.loads(install.read_text("direct_url.json") or "{}")
        editable = origin.get("dir_info", {}).get("editable")
        folder = Path(unquote(urlparse(origin["url"]).path)) if editable else site.joinpath(*module.split("."))
        own = site.is_relative_to(Path(sys.prefix).resolve())
        found.append({"version": install.version, "location": str(folder.resolve()), "own": own})
    return found


def packages() -> dict[str, Any]:
    from alignment.capture.provenance import STACK

    found = {
        module: {"location": str(locate(module) or ""), "installs": installs(module, distributions)}
        for module, distributions in {"alignment": (), **STACK}.items()
    }
    return {"python": sys.version.split()[0], "path": sys.path, "packages": found}


if __name__ == "__main__":
    answer = gpus.usable(sys.argv[2], int(sys.argv[3])) if sys.argv[1] == "devices" else packages()
    print(f"\n{ANSWER}{json.dumps(answer)}")
