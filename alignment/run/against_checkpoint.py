"""Where the sides start from different weights, the checkpoint says which of them loaded it wrongly."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from alignment.compare.findings import blame
from alignment.compare.measure import measure
from alignment.dump.checkpoint import open_checkpoint
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.errors import AlignError
from alignment.result import Finding


def blame_by_checkpoint(
    findings: Sequence[Finding], dumps: Mapping[str, Dump], checkpoints: Mapping[str, Path]
) -> None:
    """`dumps` are the sides' lifted runs, in which a weight that was loaded rightly equals its checkpoint's.

    Two recipes may name two checkpoints. Where those differ, neither side is at fault.
    """
    loaded = [each for each in findings if (each.step, each.kind) == (1, "weight")]
    with contextlib.suppress(AlignError):  # without a checkpoint, nothing is known
        stored = {side: open_checkpoint(path) if loaded else {} for side, path in checkpoints.items()}
        for finding in (each for each in loaded if all(each.tensor in own for own in stored.values())):
            own = {side: tensors[finding.tensor] for side, tensors in stored.items()}
            held = {side: dump.tensors.get(Key(1, None, "weight", finding.tensor)) for side, dump in dumps.items()}
            wrong = [side for side, tensor in held.items() if not _equals(own[side], tensor)]
            if not _equals(*own.values()):
                finding.cause, finding.cause_kind = "the sides load two checkpoints, which differ here", "checkpoint"
                finding.sides_at_fault, finding.cause_by_side = [], {}
            elif len(wrong) == 1 and not finding.sides_at_fault:
                blame(finding, wrong)


def _equals(stored: Tensor, held: Tensor | None) -> bool:
    return bool(held and held.has_values and held.shape == stored.shape and measure(stored, held).rel_max == 0)
