"""What the bundled `prepare.py` hooks do. Nothing here imports a framework, so a side is refused at once."""

from __future__ import annotations

import os
import sys

from alignment.launch.agents.probe import locate


def require(*modules: str, remedy: str = "install there, or use the environment of `align setup`") -> None:
    if missing := [module for module in modules if not locate(module)]:
        sys.exit(f"{sys.executable} has no {', '.join(missing)}: {remedy}")


def put_own_cudnn_first() -> None:
    """The machine's cuDNN, of another version, would otherwise be loaded in place of the framework's own."""
    if os.environ["ALIGN_PLATFORM"] == "cuda" and (cudnn := locate("nvidia.cudnn")):
        path = os.pathsep.join(filter(None, [str(cudnn / "lib"), os.environ.get("LD_LIBRARY_PATH")]))
        print(f"env.LD_LIBRARY_PATH={path}")
