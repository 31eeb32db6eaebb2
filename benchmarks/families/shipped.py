"""The model types that both libraries have, read from the installed libraries."""

from __future__ import annotations

import os
import subprocess

from alignment.launch.setup import Environment

_IN_TORCH = """\
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as decoders
print(*decoders)"""
# From the source, because some of the modules cannot be imported without PaddleFleet.
_IN_PADDLE = r"""
import importlib.util, pathlib, re
root = pathlib.Path(importlib.util.find_spec("paddleformers").origin).with_name("transformers")
sources = {path.parent.name: path.read_text() for path in root.glob("*/modeling.py")}
print(*(name for name, text in sources.items() if re.search(r"^class \w+ForCausalLM\(", text, re.MULTILINE)))"""


def _types(framework: str, code: str) -> set[str]:
    environment = Environment(framework)
    python = os.environ.get(environment.variable) or environment.python
    printed = subprocess.run([python, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout
    return set(printed.splitlines()[-1].split())


def shipped_by_both() -> list[str]:
    return sorted(_types("torch", _IN_TORCH) & _types("paddle", _IN_PADDLE))
