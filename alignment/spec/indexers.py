"""Which layers own an indexer. transformers prefers a list, and Megatron knows only a frequency and an offset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from alignment.spec.model import ModelConfig

FREQUENCY, OFFSET, TYPES, PATTERN = "index_topk_freq", "index_skip_topk_offset", "indexer_types", "index_topk_pattern"


def listed_owners(model: ModelConfig) -> list[bool]:
    """As transformers reads the config."""
    return [model.owns_indexer(layer) for layer in range(model.layers or 0)]


def megatron_owners(model: ModelConfig) -> list[bool]:
    return _periodic(model.layers or 0, model.size(FREQUENCY, 1), model.size(OFFSET, 0))


def _periodic(layers: int, frequency: int, offset: int) -> list[bool]:
    return [max(layer + 1 - max(offset, 1), 0) % frequency == 0 for layer in range(layers)]


def spell(owners: Sequence[bool]) -> str:
    return "".join("F" if owns else "S" for owns in owners)


def sharing_keys(owners: list[bool], model: ModelConfig) -> dict[str, Any] | None:
    """Config keys that give `owners` under both rules, the model's own if they do; None if Megatron's rule cannot."""
    count = len(owners)
    own = (model.size(FREQUENCY, 1), max(model.size(OFFSET, 0), 1))
    others = ((frequency, offset) for frequency in range(1, count + 1) for offset in range(1, count + 1))
    # Megatron applies the rule to MTP layers too, counting from the first of them, and those must stay as they were.
    mtp = model.mtp_layers
    rules = (rule for rule in (own, *others) if _periodic(mtp, *rule) == _periodic(mtp, *own))
    rule = next((rule for rule in rules if _periodic(count, *rule) == owners), None)
    if rule is None:
        return None
    keys = {FREQUENCY: rule[0], OFFSET: rule[1], TYPES: ["full" if owns else "shared" for owns in owners]}
    if pattern := model.text.get(PATTERN):
        keys[PATTERN] = spell(owners) if isinstance(pattern, str) else keys[TYPES]
    return keys
