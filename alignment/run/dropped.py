"""A library may take a setting and then ignore it. Two that both do would agree."""

from __future__ import annotations

from collections.abc import Mapping

from alignment.case.plan import SidePlan
from alignment.compare.shares import value_of
from alignment.dump.model import Dump
from alignment.spec.model import AUX_LOSS


def dropped_terms(sides: Mapping[str, SidePlan], dumps: Mapping[str, Dump]) -> list[str]:
    """For each backend that was given an auxiliary loss and computed none, a sentence that says so."""
    return [
        f"side {name} dropped the auxiliary loss: train.aux_loss_weight is {side.recipe.aux_loss_weight:g}, "
        f"but {dumps[name].info.get('model')} of the backend {side.backend} computed none"
        for name, side in sides.items()
        if side.backend and not side.side.recipe and side.recipe.aux_loss_weight and not _has_term(dumps[name])
    ]


def _has_term(dump: Dump) -> bool:
    return any(value_of(tensor) for key, tensor in dump.tensors.items() if key[2:] == ("loss", AUX_LOSS))
