"""Comparing the batches that two recipes give. Each kind of difference is shown as text, where it first occurs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from alignment.result import Finding
from alignment.spec.drawn import Row
from alignment.spec.job import IGNORED_LABEL

NAME = "data"
MARK = ">>"

_BEFORE, _AFTER = 48, 32  # characters that are shown around the place
_GRAM = 5
_ALIKE = 0.6  # the share of the shorter row's own text that two renderings of one sample have in common


@dataclass(frozen=True)
class SideRows:
    """One side's rows, in the order in which it trains on them."""

    side: str
    rows: Sequence[Row]
    max_length: int | None = None


class _Found(NamedTuple):
    kind: str
    row: int  # the reference's
    cause: str
    texts: tuple[str, str]


def compare_batches(a: SideRows, b: SideRows, rows_a_microbatch: int, microbatches: int) -> list[Finding]:
    partners = pair_rows(a.rows, b.rows)
    found = list(_order(a, b, partners))
    for ours, theirs in partners.items():
        found += _rows(ours, a, b, a.rows[ours], b.rows[theirs])
    if not found:  # rows of other lengths are padded differently as a matter of course
        found += _padding(a, b)
    findings: dict[str, Finding] = {}
    for kind, row, cause, texts in sorted(found, key=lambda each: each.row):
        step, micro = divmod(row // rows_a_microbatch, microbatches)
        where = f"microbatch {micro}, row {row % rows_a_microbatch}"
        finding = Finding(step=step + 1, phase="load", name=NAME, cause=f"{where}: {cause}", cause_kind=kind)
        finding.micro, finding.text = micro, dict(zip((a.side, b.side), texts, strict=True))
        findings.setdefault(kind, finding)
    return list(findings.values())


def pair_rows(ours: Sequence[Row], theirs: Sequence[Row]) -> dict[int, int]:
    """Which of their rows shows the same sample as each of ours, whatever the two templates wrap it in."""
    if [row.tokens for row in ours] == [row.tokens for row in theirs]:
        return {number: number for number in range(len(ours))}
    own, other = _own_text(ours), _own_text(theirs)

    def likeness(i: int, j: int) -> float:
        if ours[i].tokens == theirs[j].tokens:
            return 2.0
        return len(own[i] & other[j]) / smaller if (smaller := min(len(own[i]), len(other[j]))) else float(i == j)

    in_place = {i: i for i in range(min(len(ours), len(theirs))) if likeness(i, i) == 2}
    free = [j for j in range(len(theirs)) if j not in in_place]
    pairs = ((likeness(i, j), i, j) for i in range(len(ours)) if i not in in_place for j in free)
    partners, taken = in_place, set(in_place)
    for _, i, j in sorted((each for each in pairs if each[0] >= _ALIKE), key=lambda e: (-e[0], abs(e[1] - e[2]))):
        if i not in partners and j not in taken:
            partners[i] = j
            taken.add(j)
    # Two rows in the same place that are both left over may be one short sample, which is mostly template.
    for i in range(min(len(ours), len(theirs))):
        if i not in partners and i not in taken and len(own[i]) + len(other[i]) < 4 * _GRAM:
            partners[i] = i
    return dict(sorted(partners.items()))


def _own_text(rows: Sequence[Row]) -> list[set[str]]:
    """Each row's runs of characters, without those that most rows have, which are the template's."""
    texts = ["".join(row.texts) for row in rows]
    grams = {text: {text[start : start + _GRAM] for start in range(len(text) - _GRAM + 1)} for text in texts}
    counts = Counter(gram for each in grams.values() for gram in each)
    return [{gram for gram in grams[text] if counts[gram] <= max(1, len(grams) / 2)} for text in texts]


def _order(a: SideRows, b: SideRows, partners: dict[int, int]) -> Iterator[_Found]:
    row = next((i for i in range(min(len(a.rows), len(b.rows))) if partners.get(i) != i), None)
    if row is None:
        return
    start = _first_unequal(a.rows[row].tokens, b.rows[row].tokens) or 0
    texts = _excerpt(a.rows[row], start), _excerpt(b.rows[row], start)
    for keeper, dropper, seen in ((a, b, partners.keys()), (b, a, set(partners.values()))):
        size, limit = len(keeper.rows[row].tokens), dropper.max_length
        if row not in seen and limit and (size > limit or size == limit == keeper.max_length):
            cause = (
                f"{keeper.side} trains on a sample of {size} tokens, and {dropper.side}, limited to {limit}, drops it"
            )
            yield _Found("truncation", row, cause, texts)
            return
    later = f"; {b.side} has this one as its row {partners[row]} of the run" if row in partners else ""
    yield _Found("order", row, f"the sides train on different samples here{later}", texts)


def _rows(number: int, a: SideRows, b: SideRows, ours: Row, theirs: Row) -> Iterator[_Found]:
    """The same sample on both sides."""
    at = _first_unequal(ours.tokens, theirs.tokens)
    if at is not None:
        kind, cause = _tokens(a, b, ours, theirs, at)
        yield _Found(kind, number, cause, (_excerpt(ours, at), _excerpt(theirs, at)))
    shared = len(ours.tokens) if at is None else max(at - 1, 0)  # a label is the next token, so it differs one sooner
    if (at := _first_unequal(ours.labels[:shared], theirs.labels[:shared])) is not None:
        labels = ours.labels[at], theirs.labels[at]
        if IGNORED_LABEL in labels:
            learns, ignores = (a, b) if labels[1] == IGNORED_LABEL else (b, a)
            cause = f"token {at + 1} counts in the loss on {learns.side}, and is masked on {ignores.side}"
        else:
            cause = f"the label of token {at} is {labels[0]} on {a.side}, and {labels[1]} on {b.side}"
        yield _Found("masking", number, cause, (_trained(ours, at + 1), _trained(theirs, at + 1)))
    if (at := _first_unequal(ours.positions[:shared], theirs.positions[:shared])) is not None:
        cause = f"token {at} has position {ours.positions[at]} on {a.side}, and {theirs.positions[at]} on {b.side}"
        yield _Found("positions", number, cause, (_excerpt(ours, at), _excerpt(theirs, at)))


def _tokens(a: SideRows, b: SideRows, ours: Row, theirs: Row, at: int) -> tuple[str, str]:
    sizes = f"{len(ours.tokens)} tokens on {a.side}, and {len(theirs.tokens)} on {b.side}"
    if "".join(ours.texts) == "".join(theirs.texts):
        ids = f"{ours.tokens[at : at + 3]} on {a.side}, and {theirs.tokens[at : at + 3]} on {b.side}"
        return "tokenizer", f"the same text becomes other tokens from token {at}: {ids}"
    for side, row, whole in ((a, ours, theirs), (b, theirs, ours)):
        if len(row.tokens) == side.max_length and _is_cut_from(row.tokens, whole.tokens, at):
            return "truncation", f"the sample is cut differently from token {at}; it has {sizes}"
    return "template", f"the chat templates give different text from token {at}; the row has {sizes}"


def _is_cut_from(cut: list[int], whole: list[int], at: int) -> bool:
    """Whether the rows agree again after a gap, or one simply ends. Either may keep a few tokens at its ends."""
    head, tail = cut[at : at + 8], whole[at : at + 8]
    return len(cut) - at <= 8 or _holds(whole[at:], head) or _holds(cut[at:], tail)


def _holds(tokens: list[int], part: list[int]) -> bool:
    return any(tokens[start : start + len(part)] == part for start in range(len(tokens) - len(part) + 1))


def _padding(a: SideRows, b: SideRows) -> Iterator[_Found]:
    for number, (ours, theirs) in enumerate(zip(a.rows, b.rows, strict=False)):
        if ours.padding != theirs.padding:
            first, second = (
                f"{_excerpt(row, len(row.tokens))} and {len(row.padding)} x {row.padding[:1]}" for row in (ours, theirs)
            )
            what = "to other lengths" if len(ours.padding) != len(theirs.padding) else "with other tokens"
            yield _Found(
                "padding", number, f"the rows are padded {what}, from token {len(ours.tokens)}", (first, second)
            )


def _first_unequal(ours: Sequence[int], theirs: Sequence[int]) -> int | None:
    unequal = (at for at, (x, y) in enumerate(zip(ours, theirs, strict=False)) if x != y)
    return next(unequal, None if len(ours) == len(theirs) else min(len(ours), len(theirs)))


def _excerpt(row: Row, at: int) -> str:
    while 0 < at <= len(row.texts) and not row.texts[at - 1]:  # inside a character that takes several tokens
        at -= 1
    before, after = "".join(row.texts[:at]), "".join(row.texts[at:])
    left = "..." * (len(before) > _BEFORE) + _quoted(before[-_BEFORE:])
    right = _quoted(after[:_AFTER]) + "..." * (len(after) > _AFTER) if at < len(row.tokens) else "(the row ends)"
    return f"{left} {MARK} {right}"


def _trained(row: Row, at: int) -> str:
    return f"{_excerpt(row, at)} ({'masked' if row.labels[at - 1] == IGNORED_LABEL else 'in the loss'})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
