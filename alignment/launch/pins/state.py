"""The source check (`gate_state`): whether exactly the pinned and released sources ran, and if not, why not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from alignment import __version__, locations
from alignment.errors import AlignError
from alignment.launch.pins.components import COMPONENTS
from alignment.launch.pins.installed import Installed, canonical
from alignment.launch.pins.receipt import Entry, Receipt
from alignment.launch.setup import Environment
from alignment.launch.tools import git
from alignment.result import GateState, Side, Source
from alignment.spec.backends import BACKENDS


def gate_state(
    sides: dict[str, Side], complete: bool, overrides: Sequence[str] = (), *, freezing: bool = False
) -> GateState:
    """`sources` has `align` and SIDE/DISTRIBUTION. While `freezing`, uncommitted baselines are allowed."""
    sources = {"align": Source(version=__version__, imported_from=str(locations.PACKAGE))}
    blockers = [] if complete and len(sides) >= 2 else ["both sides must produce complete results, and did not"]
    if overrides:
        blockers.append(f"the case was changed on the command line: {' '.join(overrides)}")
    blockers += (f"align {problem}" for problem in _check_harness(sources["align"], freezing))
    try:
        receipt = Receipt.load()
    except AlignError as error:
        receipt = None
        blockers.append(str(error))
    if receipt:
        blockers += _check_receipt(receipt)
    for name, side in sides.items():
        blockers += _check_side(name, side, receipt.components if receipt else {}, sources)
    if receipt and receipt.status == "prepared" and complete:
        blockers += _untested_pins(receipt, sides)
    return GateState(state="probe" if blockers else "accepted", blockers=blockers, sources=sources)


def _check_receipt(receipt: Receipt) -> Iterator[str]:
    if receipt.status != "prepared":
        cause = (receipt.error or "it did not finish").splitlines()[0]
        yield f"the last `align pin` stopped at its {receipt.stage} stage: {cause}"
    elif receipt.mode == "develop":
        yield "`align pin` installed branches (mode develop), whose commits change"


def _untested_pins(receipt: Receipt, sides: dict[str, Side]) -> Iterator[str]:
    for key in receipt.components:
        component = COMPONENTS.get(key)
        if not component or not any(
            side.backend in BACKENDS
            and BACKENDS[side.backend].framework == component.framework
            and set(component.distributions) & set(side.info.get("packages") or ())
            for side in sides.values()
        ):
            yield f"the pin of {key} was not tested: no backend of this case imported it"


def _check_side(name: str, side: Side, entries: dict[str, Entry], sources: dict[str, Source]) -> Iterator[str]:
    packages = side.info.get("packages")
    if not packages:
        yield f"side {name} did not record what it imported"
        return
    if side.backend not in BACKENDS:
        yield f"side {name} is a command, whose own code has no pin"
        return
    framework = BACKENDS[side.backend].framework
    released = Environment(framework).released_versions()
    pinned: dict[str, Entry] = {}
    for key, component in COMPONENTS.items():
        if key in entries and component.framework == framework:
            pinned |= dict.fromkeys(component.distributions, entries[key])
            for requirement, _, version in (item.partition("==") for item in entries[key].requires):
                released[canonical(requirement)] = version
    for distribution, facts in packages.items():
        label = f"{name}/{distribution}"
        source = sources[label] = Source(version=facts["version"], imported_from=facts["location"])
        problems = _check_package(distribution, source, pinned.get(distribution), released.get(distribution))
        yield from (f"{label} {problem}" for problem in problems)


def _check_package(distribution: str, source: Source, entry: Entry | None, released: str | None) -> Iterator[str]:
    package = Path(source.imported_from or "")
    installed = Installed.holding(distribution, package)
    source.requested_commit = entry.requested_commit if entry else None
    if installed is None:
        yield "was imported from a source tree, and not from an installed release or pin"
        yield from _check_tree(package, source)
        return
    if entry and entry.record_sha256 == installed.record_sha256:
        source.checked_out_commit, source.wheel_sha256 = entry.checked_out_commit, entry.wheel_sha256
        source.pairing = entry.pairing
    elif entry:
        yield "is not the copy that `align pin` installed"
    elif released is None:
        yield f"{source.version} has no pin"
    elif source.version != released:
        yield f"is {source.version}, and should be {released}"
    elif installed.origin is not None:
        yield f"was installed from a file or a repository, and should be the release {released}"
    if changed := installed.changed_files(package):
        yield f"was edited after it was installed: {_some(changed)}"


def _check_harness(source: Source, freezing: bool) -> Iterator[str]:
    if root := locations.checkout():
        yield from _check_tree(root, source, [":!baselines"] if freezing else [])
    elif installed := Installed.holding("accuracy-alignment", locations.PACKAGE):
        source.checked_out_commit = (installed.origin or {}).get("vcs_info", {}).get("commit_id")
        if changed := installed.changed_files(locations.PACKAGE):
            yield f"was edited after it was installed: {_some(changed)}"
    else:
        yield "is neither installed nor in its own checkout"


def _check_tree(folder: Path, source: Source, exclusions: Sequence[str] = ()) -> Iterator[str]:
    try:
        # A folder that an unrelated repository ignores would otherwise pass as a clean checkout of that one.
        git(folder, "ls-files", "--error-unmatch", ".", failure="not tracked")
        source.checked_out_commit = git(folder, "rev-parse", "HEAD", failure="no commit")
        status = git(folder, "status", "--porcelain", "--untracked-files=normal", ".", *exclusions, failure="no status")
    except AlignError:
        yield "is in no readable git checkout, so its commit is unknown"
        return
    if status:
        yield f"has uncommitted changes: {_some([line[3:] for line in status.splitlines()])}"


def _some(files: Sequence[str]) -> str:
    return ", ".join(files[:3]) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
