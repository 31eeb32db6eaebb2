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


def blame_by_checkpoint(findings: Sequence[Finding], dumps: Mapping[str, Dump], checkpoint: Path) -> None:
    """`dumps` are the sides' lifted runs, in which a weight that was loaded rightly equals the checkpoint's."""
    loaded = [each for each in findings if (each.step, each.kind) == (1, "weight") and not each.sides_at_fault]
    with contextlib.suppress(AlignError):  # without a checkpoint, nothing is known
        stored = open_checkpoint(checkpoint) if loaded else {}
        for finding in (each for each in loaded if each.tensor in stored):
            held = {side: dump.tensors.get(Key(1, None, "weight", finding.tensor)) for side, dump in dumps.items()}
            wrong = [side for side, tensor in held.items() if not _equals(stored[finding.tensor], tensor)]
            if len(wrong) == 1:
                blame(finding, wrong)


def _equals(stored: Tensor, held: Tensor | None) -> bool:
    return bool(held and held.has_values and held.shape == stored.shape and measure(stored, held).rel_max == 0)
