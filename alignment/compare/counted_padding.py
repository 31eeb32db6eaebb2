"""A loss term that counts padding, against a side that packs its rows and so has none."""

from __future__ import annotations

from alignment.compare.shares import LOSS, is_objective
from alignment.dump.keys import Key
from alignment.dump.model import Dump


def reached_by(term: Key, dump: Dump) -> bool:
    """Whether the term's own modules give a gradient to padding that only this dump has.

    A term of no module is taken for the routers'.
    """
    if term.kind != "loss" or term.name == LOSS or is_objective(term):
        return False
    module = term.name.rpartition(".")[0]
    for key in (key for key in dump.padding_gradients if key[:2] == term[:2]):
        is_router = key.kind == "input_grad" and key._replace(kind="choice") in dump.tensors
        if key.name.startswith(f"{module}.") if module else is_router and _is_routers(term, dump):
            return True
    return False


def _is_routers(term: Key, dump: Dump) -> bool:
    return term._replace(kind="output", name=f"{term.name}.per_token") not in dump.tensors


def trained_on_padding(dump: Dump, step: int) -> set[str]:
    """The modules whose parameters get a gradient from that padding."""
    return {key.name for key in dump.padding_gradients if key.step == step and key.kind == "output_grad"}
