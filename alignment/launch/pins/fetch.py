"""Getting a commit, and a wheel by download or by building it."""

from __future__ import annotations

import email
import hashlib
import http.client
import re
import shutil
import urllib.request
import zipfile
from pathlib import Path

from alignment.errors import AlignError
from alignment.launch.pins.installed import canonical
from alignment.launch.pins.request import wheel_name
from alignment.launch.tools import git, uv

_SILENCE_SECONDS = 120


def clone(repository: str, revision: str, folder: Path) -> str:
    """Fetch `revision` into a new repository, and return the name that it has there if it exists."""
    failure = f"cannot clone {repository}"
    folder.mkdir(parents=True)
    git(folder, "init", "--quiet", failure=failure)
    git(folder, "remote", "add", "--", "origin", repository, failure=failure)
    try:
        git(folder, "fetch", "--quiet", "--depth=1", "origin", revision, failure=failure)
    except AlignError:
        # Some servers give out no commit by name. This also tells a missing commit from a failed clone.
        git(folder, "fetch", "--quiet", "--tags", "origin", failure=failure)
        return revision
    return "FETCH_HEAD"


def check_out(folder: Path, name: str, failure: str) -> str:
    """Return the commit that HEAD then really is."""
    git(folder, "checkout", "--quiet", "--detach", f"{name}^{{commit}}", "--", failure=failure)
    return git(folder, "rev-parse", "HEAD", failure=failure)


def build(source: Path, python: str, folder: Path) -> Path:
    git(source, "submodule", "update", "--quiet", "--init", "--recursive", failure="cannot clone its submodules")
    uv("build", "--wheel", "--python", python, "--out-dir", folder, source, failure="the wheel's build failed")
    return next(folder.glob("*.whl"))


def download(address: str, folder: Path) -> Path:
    folder.mkdir(parents=True)
    wheel = folder / wheel_name(address)
    try:
        with urllib.request.urlopen(address, timeout=_SILENCE_SECONDS) as response, wheel.open("xb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise AlignError(f"cannot download {address}: {error}") from None
    return wheel


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identify(wheel: Path) -> tuple[str, str]:
    """The distribution and version by the wheel's metadata, with which its file name may disagree."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            (path,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            metadata = email.message_from_bytes(archive.read(path))
    except (zipfile.BadZipFile, ValueError):
        raise AlignError(f"{wheel.name} is not a wheel") from None
    return canonical(metadata.get("Name", "")), metadata.get("Version", "")
