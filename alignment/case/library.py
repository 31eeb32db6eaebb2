"""Asking transformers about a model type. It takes seconds to start, so its answers are kept."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment import locations
from alignment.case import in_transformers
from alignment.errors import AlignError, did_you_mean
from alignment.files import parse_json, read_json_object, write_atomic

_VARIABLE = "ALIGN_TORCH_PYTHON"
_SCRIPT = Path(in_transformers.__file__)
_RUN = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
# The version, and when it was installed, since a fork can carry a release's number. It does not import the library.
_VERSION = """\
import importlib.metadata as m, importlib.util as u, os
print(m.version("transformers"), os.stat(u.find_spec("transformers").origin).st_mtime_ns)"""
_TIMEOUT = 600


class NoLibrary(AlignError):
    """There is no transformers to ask, or it does not know the model type."""


@dataclass(frozen=True)
class Transformers:
    where: object
    fallback: str | None = None  # an interpreter to use if there is no Torch environment

    def ask(self, question: str, model_type: str, *arguments: Any) -> dict[str, Any]:
        """in_transformers.py has the questions."""
        python = self._python(model_type)
        version = _version(python)
        text = json.dumps([question, *arguments], sort_keys=True)
        key = hashlib.sha256(repr((text, version, _SCRIPT.read_bytes())).encode()).hexdigest()[:32]
        kept = locations.cache() / "models" / f"{key}.json"
        try:
            answer = read_json_object(kept)
        except AlignError:
            output = _call(python, _RUN, str(_SCRIPT), text=text).rpartition(in_transformers.ANSWER)[2]
            answer = parse_json(output.partition("\n")[0], f"the answer of {python}")
            if "problem" not in answer:
                with contextlib.suppress(AlignError):  # a cache that cannot be written only costs time
                    write_atomic(kept, json.dumps(answer))
        library = f"transformers {version.split()[0]}"
        if "types" in answer:
            hint = did_you_mean(model_type, answer["types"])
            raise NoLibrary(f"{self.where}: {library} has no decoder of the type {model_type!r}{hint}")
        if "problem" in answer:
            raise AlignError(f"{self.where}: {library} cannot build this {model_type}: {answer['problem']}")
        return answer

    def keys(self, model_type: str) -> set[str]:
        """The keys that the type's config class takes; none if transformers cannot say."""
        try:
            return set(self.ask("keys", model_type, model_type)["keys"])
        except NoLibrary:
            return set()

    def _python(self, model_type: str) -> str:
        if chosen := os.environ.get(_VARIABLE):
            if not (found := shutil.which(Path(chosen).expanduser())):
                raise AlignError(f"{chosen}: no such interpreter ({_VARIABLE})")
            return str(Path(found).absolute())
        for python in (locations.environments() / "torch" / "bin" / "python", self.fallback):
            if python and (found := shutil.which(python)):
                return str(Path(found).absolute())
        raise NoLibrary(
            f"{self.where}: transformers must be asked about {model_type!r}, and there is no torch environment:"
            f" run `align setup`, or name your own interpreter in {_VARIABLE}"
        )


@functools.cache
def _version(python: str) -> str:
    return _call(python, _VERSION).strip().rpartition("\n")[2]


def _call(python: str, *code: str, text: str = "") -> str:
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    try:
        with tempfile.TemporaryDirectory(prefix="align-") as empty:
            done = subprocess.run(
                [python, "-c", *code], input=text, capture_output=True, errors="replace", env=variables, cwd=empty,
                timeout=_TIMEOUT, check=False,
            )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else f"no answer in {_TIMEOUT} s"
        raise NoLibrary(f"{python}: cannot query its transformers package: {reason}") from None
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise NoLibrary(f"{python}: cannot query its transformers package: {reason}")
    return done.stdout
