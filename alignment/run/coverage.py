"""What a case leaves untested that its dumps cannot show."""

from __future__ import annotations

from collections.abc import Iterator

from alignment.case.plan import SidePlan


def recipe_gaps(side: SidePlan) -> Iterator[str]:
    recipe, model, selection = side.recipe, side.model, side.selection
    if side.backend and model and not side.side.recipe:  # any other side has a model and a recipe of its own
        if model.key("mtp_layers") and not (model.mtp_layers and recipe.mtp_loss_weight):
            yield "MTP was off"
        if model.has_indexer and not recipe.indexer_loss_weight:
            yield "the indexer loss was off"
    if selection.include != ("*",) or selection.exclude:
        yield "capture.include or capture.exclude left tensors out"
