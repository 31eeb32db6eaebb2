"""The hypotheses, in the order in which they are tried."""

from __future__ import annotations

from alignment.compare.explain.evidence import Cause, Evidence


def explain(evidence: Evidence) -> Cause:
    row = evidence.rows[0]
    return Cause(row.problem or "unknown", row.detail or "unknown")
