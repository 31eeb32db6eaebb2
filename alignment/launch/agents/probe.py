"""`probe devices FRAMEWORK` and `probe packages MODULE...`: ask a side's interpreter, and print the answer as JSON."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import platform
import sys
from pathlib import Path
from typing import Any

from alignment.capture.provenance import STACK

ANSWER = "align-probe: "


def devices(framework: str) -> list[str]:
    if framework == "torch":
        import torch

        return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    import paddle

    count = paddle.device.cuda.device_count() if paddle.device.is_compiled_with_cuda() else 0
    return [paddle.device.cuda.get_device_name(index) for index in range(count)]


def locate(module: str) -> Path | None:
    """Where `import module` would lead, found without running the module itself."""
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:
        return None
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).resolve()
    return Path(spec.origin).resolve() if spec.origin else None


def _installed_at(distribution: importlib.metadata.Distribution, module: str) -> Path:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        from urllib.parse import unquote, urlparse

        return Path(unquote(urlparse(origin["url"]).path)).resolve()
    return Path(str(distribution.locate_file(module.replace(".", "/")))).resolve()


def _package(module: str) -> dict[str, Any]:
    names = STACK.get(module, ())
    copies = [copy for name in names for copy in importlib.metadata.distributions(name=name)]
    location = locate(module)
    return {
        "location": str(location) if location else None,
        "installed": [{"version": copy.version, "location": str(_installed_at(copy, module))} for copy in copies],
    }


def packages(modules: list[str]) -> dict[str, Any]:
    return {"python": platform.python_version(), "packages": {module: _package(module) for module in modules}}


if __name__ == "__main__":
    answer = devices(sys.argv[2]) if sys.argv[1] == "devices" else packages(sys.argv[2:])
    print(f"\n{ANSWER}{json.dumps(answer)}")
