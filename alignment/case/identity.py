"""What a baseline is a baseline of: the model, data, recipe and precision, and never the code."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from alignment.case.plan import Plan
from alignment.dump.checkpoint import weight_files
from alignment.dump.digest import digest_of_files
from alignment.files import read_text

# Overrides that leave it the same case. Fewer steps are a prefix; the rest do not touch the numbers of both sides.
_SAME_CASE = ("sides.", "launch.", "train.steps=", "timeout=", "prove_determinism=")


def changing_overrides(plan: Plan) -> list[str]:
    return [override for override in plan.loaded.overrides if not override.strip().startswith(_SAME_CASE)]


def identity(plan: Plan) -> dict[str, str]:
    """Keys that are at their defaults are left out, so that a key added in a later release makes nothing stale."""
    case, source = plan.case, plan.source
    weights = digest_of_files(weight_files(source.folder)) if source.folder else source.seed
    config = {key: value for key, value in source.config.items() if key != "transformers_version"}
    samples = [line.strip() for line in read_text(Path(case.data.path)).split("\n")] if case.data.path else None
    data = [list(filter(None, samples)) if samples else case.data.seed, case.data.length]
    recipe = case.train.model_dump(exclude={"steps", "pad_multiple"}, exclude_defaults=True)
    parts = {"model": [config, weights], "data": data, "recipe": recipe}
    digests = {
        name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:16] for name, part in parts.items()
    }
    return digests | {"padding": str(plan.pad_multiple), "precision": case.precision}
