"""Carrying out `align pin`. All wheels are fetched before any environment changes, and the receipt lists each step."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path

from alignment import locations
from alignment.errors import AlignError
from alignment.launch.pins import fetch
from alignment.launch.pins.components import COMPONENTS
from alignment.launch.pins.installed import Installed
from alignment.launch.pins.receipt import Entry, Receipt, Stage
from alignment.launch.pins.request import Pin, Request, check
from alignment.launch.setup import FRAMEWORKS, Environment, base_python, exclusive, say
from alignment.launch.tools import without_secrets


def prepare(read_request: Callable[[], Request], copies: Sequence[Path] = ()) -> Receipt:
    """The request is read in here, so that one which cannot be read leaves a receipt too."""
    with exclusive():
        job = _Job([Receipt.path(), *copies])
        try:
            job.enter("request")
            job.run(read_request())
            job.receipt.status, job.receipt.stage = "prepared", None
        except (AlignError, OSError) as error:
            job.receipt.status, job.receipt.error = "failed", without_secrets(str(error))
        finally:
            shutil.rmtree(job.folder, ignore_errors=True)
        job.save()
    return job.receipt


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except AlignError as error:
        raise AlignError(f"{name}: {error}") from None


class _Job:
    def __init__(self, receipt_paths: Sequence[Path]) -> None:
        self.receipt = Receipt(started=datetime.now(timezone.utc).isoformat(timespec="seconds"))
        self.receipt_paths = receipt_paths
        self.folder = locations.environments() / "pin-work"

    def save(self) -> None:
        for path in self.receipt_paths:
            self.receipt.save(path)

    def enter(self, stage: Stage, progress: str = "") -> None:
        """Saved at once, so that even a kill leaves a receipt which says where."""
        self.receipt.stage = stage
        self.save()
        if progress:
            say(without_secrets(progress))

    def run(self, request: Request) -> None:
        self.receipt.mode = request.mode
        self.receipt.components = {name: _entry(name, pin) for name, pin in request.components.items()}
        check(request)
        environments = _environments(request)
        shutil.rmtree(self.folder, ignore_errors=True)
        wheels = {}
        for name, pin in request.components.items():
            with _about(name):
                wheels[name] = self._obtain(name, pin)
        for environment, names in environments.items():
            self.enter("install")
            environment.release()
            if names:
                environment.mark("installing")
                for name in names:
                    with _about(name):
                        self._install(name, wheels[name], request.components[name].requires, environment)
                environment.mark("pinned")
                self._note_unmet_requirements(environment)

    def _obtain(self, name: str, pin: Pin) -> Path:
        entry = self.receipt.components[name]
        source, wheels = self.folder / name / "source", self.folder / name / "wheel"
        if pin.commit or pin.branch or not pin.wheel:
            self._check_out(name, pin, source)
        if pin.wheel:
            self.enter("download", f"{name}: downloading {pin.wheel}")
            wheel = fetch.download(pin.wheel, wheels)
        else:
            self.enter("build", f"{name}: building a wheel from {entry.checked_out_commit}")
            wheel = fetch.build(source, base_python(), wheels)
            entry.wheel = wheel.name
            entry.pairing = "proven" if pin.commit else "unproven"
        self.enter("digest")
        entry.wheel_sha256 = fetch.sha256(wheel)
        if pin.sha256 and entry.wheel_sha256 != pin.sha256.lower():
            raise AlignError(f"{wheel.name} has sha256 {entry.wheel_sha256}, and its pin is {pin.sha256}")
        entry.distribution, entry.version = fetch.identify(wheel)
        if entry.distribution not in (expected := COMPONENTS[name].distributions):
            raise AlignError(f"{wheel.name} holds {entry.distribution}, not {' or '.join(expected)}")
        return wheel

    def _check_out(self, name: str, pin: Pin, source: Path) -> None:
        entry = self.receipt.components[name]
        revision = entry.requested_commit or pin.branch or "HEAD"
        self.enter("clone", f"{name}: fetching {revision} from {entry.repository}")
        fetched = fetch.clone(pin.repository or COMPONENTS[name].repository, revision, source)
        self.enter("checkout")
        entry.checked_out_commit = fetch.check_out(
            source, fetched, f"cannot check out {revision} of {entry.repository}"
        )
        if pin.commit and entry.checked_out_commit != entry.requested_commit:
            raise AlignError(f"asked for commit {revision}, and HEAD is {entry.checked_out_commit}")

    def _install(self, name: str, wheel: Path, requires: Sequence[str], environment: Environment) -> None:
        entry = self.receipt.components[name]
        self.enter("install", f"{name}: installing {entry.distribution} {entry.version}")
        if requires:
            environment.install(*requires, failure="cannot install what it requires")
        # By every name: paddlepaddle and paddlepaddle-gpu would otherwise overwrite each other's files.
        environment.pip("uninstall", *COMPONENTS[name].distributions, failure="cannot remove its release")
        self.enter("digest")
        if (now := fetch.sha256(wheel)) != entry.wheel_sha256:
            raise AlignError(f"{wheel.name} changed before its install: sha256 {entry.wheel_sha256}, and now {now}")
        self.enter("install")
        environment.install("--no-cache", wheel, failure=f"cannot install {wheel.name}")
        installed = Installed.find(entry.distribution or "", environment.site_packages)
        if installed is None:
            raise AlignError(f"{entry.distribution} is not in {environment.site_packages} after its install")
        entry.installed_at, entry.record_sha256 = str(installed.site), installed.record_sha256

    def _note_unmet_requirements(self, environment: Environment) -> None:
        """No dependency is installed unasked, since it would be unpinned. Forks often declare more than they use."""
        try:
            environment.pip(
                "check", failure=f"{environment.framework}: list the missing packages under a pin's `requires`"
            )
        except AlignError as error:
            self.receipt.notes.append(str(error))


def _entry(name: str, pin: Pin) -> Entry:
    return Entry(
        repository=without_secrets(pin.repository or COMPONENTS[name].repository),
        branch=pin.branch,
        requested_commit=pin.commit and pin.commit.lower(),
        wheel=pin.wheel and without_secrets(pin.wheel),
        requires=pin.requires,
    )


def _environments(request: Request) -> dict[Environment, list[str]]:
    """The environments to prepare, each with its pinned components. A user's own interpreter is never changed."""
    chosen = {}
    for environment in map(Environment, FRAMEWORKS):
        names = [name for name in request.components if COMPONENTS[name].framework == environment.framework]
        if not os.environ.get(environment.variable):
            chosen[environment] = names
        elif names:
            raise AlignError(f"{environment.variable} is set, so no run would use the pin of {names[0]}; unset it")
    return chosen
