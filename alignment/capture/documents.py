"""Whether a microbatch's rows are packed or split over ranks, and so where its tokens belong in the dump."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from alignment.capture.adapter import Call
from alignment.capture.stack import Stack
from alignment.pairing.padding import LOOKS_AHEAD
from alignment.spec.token_map import Document, TokenMap, documents_by_position

if TYPE_CHECKING:
    from alignment.capture.session import Session


def token_map(session: Session, stack: Stack, fields: dict[str, Any], call: Call) -> TokenMap | None:
    """None for whole rows of one document each. `fields` are those of the batch."""
    (rows, length), ranks = session.rows, stack.context.ranks
    if held := stack.documents(call) or (_by_position(session, stack, fields) if ranks == 1 else None):
        session.info |= {"packed": True, LOOKS_AHEAD: stack.looks_ahead()}
        return TokenMap.of(held, stack.context, packed=True)
    whole = Document(length * ranks, length * ranks)
    return TokenMap.of([[whole]] * rows, stack.context, packed=False) if ranks > 1 else None


def _by_position(session: Session, stack: Stack, fields: dict[str, Any]) -> list[list[Document]] | None:
    """If the positions start again within a row, or the rows are known to be packed."""
    recorder, stages, positions = session.recorder, stack.stages, fields.get("position_ids")
    if positions is None:  # a later stage of a pipeline may be given none
        told = stages and recorder.writer.virtual_stage and stages.heard("documents", recorder.step, recorder.micro)
        return [[Document(*each) for each in row] for row in told] if told else None
    found = documents_by_position(recorder.values(positions)) if tuple(positions.shape) == session.rows else None
    if not found or not (session.options.packed or any(each.real for row in found for each in row[1:])):
        return None
    if stages and not recorder.writer.virtual_stage:
        stages.tell("documents", recorder.step, recorder.micro, found)
    return found
