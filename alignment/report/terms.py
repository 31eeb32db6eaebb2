"""The project's own terms, each with the few words that a report puts beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from alignment.report.wording import blamed
from alignment.result import Finding, GateState, Result, Source

OF_FINDINGS = {
    "origin": "a module whose results differ although its inputs are identical. Other tensors differ because of it",
    "baseline": "the saved summary of an earlier run that passed",
    "moved": "this side no longer matches the baseline",
    "at fault": "the evidence shows that this side is the wrong one",
    "limit": "the largest relative error that counts as rounding",
    "ULP": "the distance between two neighbouring floating-point numbers",
}
STATUSES = {
    "diverged": "differs by more than rounding",
    "missing": "only one side has it",
    "undecided": "too little was captured to judge it",
    "waived": "differs, and the case allows that",
    "rounding": "equal within the limit",
    "bitwise": "every bit is equal",
}
MEASURES = {
    "relative L2": "the norm of the difference, over the norm of the first side's tensor",
    "relative max": "the largest difference, over the first side's largest value",
    "limit": OF_FINDINGS["limit"],
}
SOURCE_STATES = {
    "accepted": "exactly the pinned and released sources ran",
    "probe": "it is not proven that the pinned and released sources ran",
}
OF_SOURCES = {
    "pinned": "an exact commit or wheel of a library, installed by align pin",
    "released": "the published version, for a library that has no pin",
}
_PRECISIONS = {"lifted": "float32 code run in float64"}
_GATES = {"rounding": "rounding errors pass", "bitwise": "every bit must be equal"}
_EVIDENCE = {
    "sketches": "512 numbers stand for each large tensor",
    "digests": "only hashes of the tensors",
    "numbers": "only logged numbers",
    "rounded": "only numbers that were rounded for printing",
}


def in_findings(findings: Sequence[Finding]) -> dict[str, str]:
    """The terms that these findings are shown with."""
    states = {state for finding in findings for state in finding.baseline.values()}
    used = {
        "origin": any(finding.isolated and finding.is_fault for finding in findings),
        "baseline": bool(states),
        "moved": bool(states - {"matches"}),
        "at fault": any(each.baseline.get(side) != "moved" for each in findings for side in blamed(each)),
        "limit": any(finding.limit is not None for finding in findings),
        "ULP": any(finding.bits for finding in findings),
    }
    return {term: meaning for term, meaning in OF_FINDINGS.items() if used[term]}


def conditions(result: Result) -> Iterator[tuple[str, str]]:
    """How the sides were compared: each term, and its meaning where it is not a common one."""
    if result.precision:
        yield result.precision, _PRECISIONS.get(result.precision, "")
    if result.verdict != "error":
        yield f"{result.gate} gate", _GATES[result.gate]
    if result.evidence != "tensors":
        yield f"evidence: {result.evidence}", _EVIDENCE[result.evidence]


def source_check(gate: GateState) -> str:
    if gate.state == "accepted":
        return f"{SOURCE_STATES['accepted'].capitalize()}, with no local changes."
    if not gate.blockers:
        return "The versions of the libraries were not checked. This does not change the verdict."
    return f"{SOURCE_STATES['probe'].capitalize()}. This does not change the verdict. The reasons:"


def source_facts(source: Source) -> list[tuple[str, str]]:
    """What is known of a source. Whether its wheel was built from its commit is a question only if it has both."""
    built = "built from that commit" if source.pairing == "proven" else "not known to be built from that commit"
    has_commit = source.requested_commit or source.checked_out_commit
    facts = {
        "requested commit": source.requested_commit,
        "checked-out commit": source.checked_out_commit,
        f"wheel ({built}), sha256" if has_commit else "wheel, sha256": source.wheel_sha256,
        "imported from": source.imported_from,
    }
    return [(label, value) for label, value in facts.items() if value]
