"""What to pin: a pin file, overruled by arguments, and checked against its mode before anything is fetched."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import unquote, urlsplit

from alignment.errors import AlignError, did_you_mean
from alignment.launch.pins.components import COMPONENTS
from alignment.launch.pins.receipt import Mode
from alignment.validation import Strict, validate
from alignment.yamlio import read_yaml_mapping

_COMMIT = re.compile(r"[0-9a-fA-F]{40}")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_BRANCH = re.compile(r"\w[\w./+-]*")
_EXACT_REQUIREMENT = re.compile(r"\w[\w.-]*==\w[\w.+!]*")
_REMOTE = re.compile(r"[^/]*:")  # a URL, or git's user@host:path
_BRANCH_FOLDERS = {"develop", "main", "master"}


class Pin(Strict):
    repository: str | None = None
    commit: str | None = None
    branch: str | None = None
    wheel: str | None = None
    sha256: str | None = None
    requires: list[str] = []


class Request(Strict):
    version: Literal[1] = 1
    mode: Mode | None = None
    components: dict[str, Pin] = {}


def read_request(file: Path | None, mode: str | None, sources: Iterable[str], wheels: Iterable[str]) -> Request:
    """`sources` are NAME=[REPOSITORY@]REVISION and `wheels` NAME=URL[#sha256=HEX]. NAME= with no value is ignored."""
    saved = validate(Request, read_yaml_mapping(file), file) if file else Request()
    chosen = validate(Request, {"mode": mode}, "--mode").mode or saved.mode
    # Asking for the released versions overrules a file's pins, but it contradicts pins given beside it.
    from_file = saved.components if file and mode != "released" else {}
    pins = {_known(name): _anchored(pin, (file or Path()).parent) for name, pin in from_file.items()}
    for name, value in _assignments(sources):
        pins[name] = _with_source(name, pins.get(name, Pin()), value, chosen)
    for name, value in _assignments(wheels):
        address, _, digest = value.partition("#sha256=")
        pins[name] = pins.get(name, Pin()).model_copy(update={"wheel": address, "sha256": digest or None})
    components = {name: _anchored(pin, Path()) for name, pin in pins.items()}
    return Request(mode=chosen or ("pinned" if pins else "released"), components=components)


def check(request: Request) -> None:
    if request.mode == "released" and request.components:
        raise AlignError(f"mode released takes no pins, and got {', '.join(request.components)}")
    if request.mode != "released" and not request.components:
        raise AlignError(f"mode {request.mode} needs at least one of {', '.join(COMPONENTS)}")
    problems = [
        f"{name}: {problem}"
        for name, pin in request.components.items()
        for problem in (*_problems(name, pin), *(_loose_ends(pin) if request.mode == "pinned" else ()))
    ]
    if problems:
        raise AlignError("\n  ".join(problems))


def wheel_name(address: str) -> str:
    return PurePosixPath(unquote(urlsplit(address).path)).name


def _known(name: str) -> str:
    if name not in COMPONENTS:
        hint = did_you_mean(name, COMPONENTS) or f"; there are {', '.join(COMPONENTS)}"
        raise AlignError(f"unknown component {name!r}{hint}")
    return name


def _assignments(arguments: Iterable[str]) -> Iterator[tuple[str, str]]:
    seen = set()
    for argument in arguments:
        name, equals, value = (part.strip() for part in argument.partition("="))
        if _known(name) in seen:
            raise AlignError(f"{name} is given twice")
        if value or not equals:
            seen.add(name)
            yield name, value


def _with_source(name: str, pin: Pin, value: str, mode: Mode | None) -> Pin:
    repository, at, revision = value.rpartition("@")
    if at and re.fullmatch(r"\w+://[^/]*|\w*", repository) and re.search("[:/]", revision):
        raise AlignError(f"{name}: expected REPOSITORY@REVISION, and the last @ is part of the repository")
    is_branch = mode == "develop" and not _COMMIT.fullmatch(revision)
    update = {
        "repository": repository or pin.repository,
        "commit": None if is_branch else revision or None,
        "branch": revision or None if is_branch else None,
    }
    if revision.lower() != (pin.commit or pin.branch or "").lower():
        update |= {"wheel": None, "sha256": None}  # the file's wheel came from the file's revision
    return pin.model_copy(update=update)


def _anchored(pin: Pin, folder: Path) -> Pin:
    """`pin` with its local paths made absolute, so that none can be taken for an option either."""
    update = {}
    if pin.repository and not _REMOTE.match(pin.repository):
        update["repository"] = str((folder / pin.repository).absolute())
    if pin.wheel and not _REMOTE.match(pin.wheel):
        update["wheel"] = (folder / pin.wheel).absolute().as_uri()
    return pin.model_copy(update=update)


def _problems(name: str, pin: Pin) -> Iterator[str]:
    if pin.commit is not None and not _COMMIT.fullmatch(pin.commit):
        yield f"commit {pin.commit!r} is not 40 hex digits; a short commit, a tag or a branch can point elsewhere later"
    if pin.branch is not None and not _BRANCH.fullmatch(pin.branch):
        yield f"{pin.branch!r} is not a branch name"
    if pin.commit and pin.branch:
        yield "give a commit or a branch, not both"
    if pin.sha256 is not None and not (pin.wheel and _SHA256.fullmatch(pin.sha256)):
        yield "sha256 must be 64 hex digits, and needs a wheel"
    if pin.wheel:
        yield from _address_problems(pin.wheel)
    elif not COMPONENTS[name].buildable:
        yield f"has compiled code that align cannot build; give its wheel: --wheel {name}=URL#sha256=HEX"
    for requirement in pin.requires:
        if not _EXACT_REQUIREMENT.fullmatch(requirement):
            yield f"requires {requirement!r}, which is not NAME==VERSION"


def _address_problems(address: str) -> Iterator[str]:
    try:
        parts = urlsplit(address)
    except ValueError as error:
        yield f"the wheel's address is malformed: {error}"
        return
    if parts.scheme not in ("https", "http", "file") or not wheel_name(address).endswith(".whl"):
        yield f"{address} is not the path or the http(s) address of a .whl file"
    if "@" in parts.netloc:
        yield "a wheel's address cannot hold a password; use a signed address, or download the file first"


def _loose_ends(pin: Pin) -> Iterator[str]:
    """What mode `pinned` refuses and mode `develop` allows."""
    if pin.commit is None:
        yield "mode pinned needs a full 40-hex commit"
    if pin.wheel and pin.sha256 is None:
        yield "mode pinned needs the wheel's sha256"
    if pin.wheel and _moves(pin.wheel, pin.commit):
        yield f"{pin.wheel} is an address whose content changes, which mode pinned refuses"


def _moves(address: str, commit: str | None) -> bool:
    """Whether the file at this address can change: it lies under `latest`, or under a branch and not a commit."""
    if address.startswith("file:"):
        return False
    folders = set(unquote(address.partition("?")[0]).lower().split("/")[3:-1])
    return "latest" in folders or (bool(folders & _BRANCH_FOLDERS) and (commit or "").lower() not in folders)
