"""Comparing the batches that two recipes give. Each distinct difference is shown as text, where it first occurs."""

from __future__ import annotations

import difflib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from alignment.recipes.samples import pair_rows
from alignment.result import Finding
from alignment.spec.drawn import Row
from alignment.spec.job import IGNORED_LABEL

NAME = "data"

_BEFORE, _AFTER = 48, 32  # characters that are shown around the place
_MOST_OF_A_KIND = 8
_SHORTEST_MATCH = 4  # tokens. Fewer that agree between two edits do so by chance
_KEPT_AT_AN_END = 8  # tokens that a library may keep where it cuts a row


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
    what: tuple[object, ...] = ()  # equal for the same difference in another row


class _Sample(NamedTuple):
    """The same sample on both sides."""

    number: int
    ours: Row
    theirs: Row
    equal: list[difflib.Match]  # the runs of equal tokens; the last is empty, and marks both ends

    def gaps(self) -> Iterator[tuple[int, int, str, str, difflib.Match]]:
        """What lies before each equal run: its start on each side, its text on each side, and that run."""
        i = j = 0
        for run in self.equal:
            yield i, j, "".join(self.ours.texts[i : run.a]), "".join(self.theirs.texts[j : run.b]), run
            i, j = run.a + run.size, run.b + run.size


def compare_batches(
    a: SideRows, b: SideRows, rows_a_microbatch: int, microbatches: int, *, files_differ: bool = False
) -> list[Finding]:
    """`files_differ` says that the two sides' data files are known to have different texts."""
    partners = pair_rows(a.rows, b.rows)
    samples = list(_distinct_samples(a, b, partners))
    edits = list(_edits(a, b, samples))
    found = [*_order(a, b, partners), *(_own_words(edits) if files_differ else edits), *_masks(a, b, samples)]
    found += [each for sample in samples for each in _values(a, b, sample)]
    found += _padding(a, b, partners, rows_a_microbatch)
    distinct: dict[object, _Found] = {}
    for each in sorted(found, key=lambda each: each.row):
        distinct.setdefault((each.kind, each.what), each)
    findings, seen, totals = [], Counter[str](), Counter(each.kind for each in distinct.values())
    for kind, row, cause, texts, _ in distinct.values():
        seen[kind] += 1
        if seen[kind] <= _MOST_OF_A_KIND:
            step, micro = divmod(row // rows_a_microbatch, microbatches)
            finding = Finding(step=step + 1, micro=micro, phase="load", name=NAME, cause="", cause_kind=kind)
            finding.cause = f"microbatch {micro}, row {row % rows_a_microbatch}: {cause}"
            if seen[kind] == _MOST_OF_A_KIND < totals[kind]:
                finding.cause += f"; and {totals[kind] - seen[kind]:,} more of this kind"
            finding.text = dict(zip((a.side, b.side), texts, strict=True))
            findings.append(finding)
    return findings


def _distinct_samples(a: SideRows, b: SideRows, partners: dict[int, int]) -> Iterator[_Sample]:
    """Each only once, although later epochs repeat it."""
    seen = set()
    for i, j in partners.items():
        rows = a.rows[i], b.rows[j]
        content = tuple(tuple(part) for row in rows for part in (row.tokens, row.labels, row.positions))
        if content not in seen:
            seen.add(content)
            yield _Sample(i, *rows, _equal_runs(*rows))


def _equal_runs(ours: Row, theirs: Row) -> list[difflib.Match]:
    a, b = ours.tokens, theirs.tokens
    start = _common_length(a, b)
    end = _common_length(a[start:][::-1], b[start:][::-1])
    middle = difflib.SequenceMatcher(None, a[start : len(a) - end], b[start : len(b) - end], autojunk=False)
    inner = [(x + start, y + start, size) for x, y, size in middle.get_matching_blocks() if size >= _SHORTEST_MATCH]
    runs = [(0, 0, start), *inner, (len(a) - end, len(b) - end, end)]
    return [*(difflib.Match(*run) for run in runs if run[2]), difflib.Match(len(a), len(b), 0)]


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _order(a: SideRows, b: SideRows, partners: dict[int, int]) -> Iterator[_Found]:
    row = next((i for i in range(min(len(a.rows), len(b.rows))) if partners.get(i) != i), None)
    if row is None:
        return
    start = _common_length(a.rows[row].tokens, b.rows[row].tokens)
    texts = _excerpt(a.rows[row], start), _excerpt(b.rows[row], start)
    for side, is_one_behind in ((a, partners.get(row + 1) == row), (b, partners.get(row) == row + 1)):
        if row and is_one_behind and side.rows[row].tokens == side.rows[row - 1].tokens:
            yield _Found("repetition", row, f"{side.side} repeats the sample before, so the rest come one late", texts)
            return
    alone = len(a.rows) - len(partners)
    rest = f"; {alone} of {len(a.rows)} rows are on one side only" if alone else ""
    for keeper, dropper, seen in ((a, b, partners.keys()), (b, a, set(partners.values()))):
        size, limit = len(keeper.rows[row].tokens), dropper.max_length
        if row not in seen and limit and (size > limit or size == limit == keeper.max_length):
            cause = (
                f"{keeper.side} trains on a sample of {size} tokens, and {dropper.side}, limited to {limit}, drops it"
            )
            yield _Found("truncation", row, cause + rest, texts, ("dropped",))
            return
    yield _Found("order", row, f"the sides train on different samples here{rest}", texts)


def _edits(a: SideRows, b: SideRows, samples: Sequence[_Sample]) -> Iterator[_Found]:
    """Each stretch of tokens that the sides do not share."""
    for sample in samples:
        number, ours, theirs, _ = sample
        for i, j, x, y, run in sample.gaps():
            texts = _excerpt(ours, i), _excerpt(theirs, j)
            spans = (a, ours, i, run.a, run.b - j), (b, theirs, j, run.b, run.a - i)
            if (i, j) == (run.a, run.b):
                pass
            elif x == y:
                ids = f"{_spelt(ours, i, run.a)} on {a.side}, and {_spelt(theirs, j, run.b)} on {b.side}"
                yield _Found("tokenizer", number, f"the same text becomes other tokens from token {i}: {ids}", texts)
            elif any(_is_cut(*span) for span in spans):
                sizes = f"{len(ours.tokens)} tokens on {a.side}, and {len(theirs.tokens)} on {b.side}"
                yield _Found("truncation", number, f"the sample is cut from token {i}; it has {sizes}", texts)
            else:
                has = f"{_short(x)} on {a.side}, and {_short(y)} on {b.side}"
                yield _Found("template", number, f"the templates differ at token {i}: {has}", texts, (x, y))


def _own_words(edits: Sequence[_Found]) -> Iterator[_Found]:
    """Where the files differ, an edit in only one sample is in its own text, and not in the template."""
    counts = Counter(each.what for each in edits)
    for each in edits:
        if each.kind == "template" and counts[each.what] == 1:
            yield each._replace(kind="dataset", cause=each.cause.replace("templates", "samples", 1), what=())
        else:
            yield each


def _is_cut(side: SideRows, row: Row, start: int, end: int, others: int) -> bool:
    """Whether a row of the greatest length lacks, at one of its ends, tokens that the other side has."""
    at_an_end = start <= _KEPT_AT_AN_END or len(row.tokens) - end <= _KEPT_AT_AN_END
    return len(row.tokens) == side.max_length and at_an_end and others > end - start


def _masks(a: SideRows, b: SideRows, samples: Sequence[_Sample]) -> Iterator[_Found]:
    """Each stretch of shared tokens that only one side trains on."""
    found = []
    for sample in samples:
        number, ours, theirs, _ = sample
        for places in _of_equal_text(sample):
            flags = [(_is_trained(ours, i), _is_trained(theirs, j), i, j) for i, j in places if i and j]
            for (own, other), group in itertools.groupby(flags, key=lambda each: each[:2]):
                if own != other:
                    stretch = list(group)
                    (_, _, i, j), text = stretch[0], "".join(ours.texts[stretch[0][2] : stretch[-1][2] + 1])
                    learns, ignores = (a, b) if own else (b, a)
                    cause = (
                        f"from token {i}, {_short(text)} is in the loss on {learns.side}, and masked on {ignores.side}"
                    )
                    found.append(
                        _Found("masking", number, cause, (_trained(ours, i), _trained(theirs, j)), (own, text))
                    )
    # A stretch that recurs is a part of the template. The others are the samples' own words, and count as one.
    counts = Counter(each.what for each in found)
    yield from (each if counts[each.what] > 1 else each._replace(what=each.what[:1]) for each in found)


def _of_equal_text(sample: _Sample) -> list[list[tuple[int, int]]]:
    """The places of the shared tokens, in groups. Text that is only tokenised differently does not end a group."""
    groups: list[list[tuple[int, int]]] = [[]]
    for _, _, ours, theirs, run in sample.gaps():
        if ours != theirs:
            groups.append([])
        groups[-1] += [(run.a + k, run.b + k) for k in range(run.size)]
    return groups


def _values(a: SideRows, b: SideRows, sample: _Sample) -> Iterator[_Found]:
    """The labels and positions of shared tokens."""
    number, ours, theirs, equal = sample
    for run in equal:
        for i, j in zip(range(run.a, run.a + run.size), itertools.count(run.b), strict=False):
            x, y = ours.labels[i], theirs.labels[j]
            both_end = (i + 1, j + 1) == (len(ours.tokens), len(theirs.tokens))
            if x != y and (both_end or (i + 1 < run.a + run.size and IGNORED_LABEL not in (x, y))):
                cause = f"the label of token {i} is {x} on {a.side}, and {y} on {b.side}"
                yield _Found("masking", number, cause, (_excerpt(ours, i), _excerpt(theirs, j)), ("label",))
                return
            if ours.positions[i] - i != theirs.positions[j] - j:
                cause = f"token {i} has position {ours.positions[i]} on {a.side}, and {theirs.positions[j]} on {b.side}"
                yield _Found("positions", number, cause, (_excerpt(ours, i), _excerpt(theirs, j)))
                return


def _padding(a: SideRows, b: SideRows, partners: dict[int, int], size: int) -> Iterator[_Found]:
    """What each side adds to the longest row of a microbatch, and which token it pads with."""
    starts = range(0, min(len(a.rows), len(b.rows)), size)
    of_same_samples = [start for start in starts if all(partners.get(i) == i for i in range(start, start + size))]
    for start in of_same_samples or starts:  # other samples have other lengths, and so may get other padding
        groups = a.rows[start : start + size], b.rows[start : start + size]
        added = [min(len(row.padding) for row in rows) for rows in groups]
        tokens = [{token for row in rows for token in row.padding} for rows in groups]
        if added[0] != added[1]:
            cause = f"the longest row gets {added[0]} padding tokens on {a.side}, and {added[1]} on {b.side}"
        elif all(tokens) and tokens[0] != tokens[1]:
            cause = f"the padding token is {sorted(tokens[0])} on {a.side}, and {sorted(tokens[1])} on {b.side}"
        else:
            continue
        ours, theirs = (
            f"{_excerpt(rows[0], len(rows[0].tokens))}, then {len(rows[0].padding)} of padding" for rows in groups
        )
        yield _Found("padding", start, cause, (ours, theirs), (added[0] != added[1],))


def _is_trained(row: Row, at: int) -> bool:
    return row.labels[at - 1] != IGNORED_LABEL


def _excerpt(row: Row, at: int) -> str:
    before, after = "".join(row.texts[:at]), "".join(row.texts[at:])
    left = "..." * (len(before) > _BEFORE) + _quoted(before[-_BEFORE:])
    return f"{left} >> {_short(after) if at < len(row.tokens) else '(the row ends)'}"


def _spelt(row: Row, start: int, end: int) -> str:
    """The first tokens of a stretch, each with its text."""
    return ", ".join(f"{row.tokens[at]} {_quoted(row.texts[at])}" for at in range(start, end)[:3]) or "nothing"


def _trained(row: Row, at: int) -> str:
    return f"{_excerpt(row, at)} ({'in the loss' if _is_trained(row, at) else 'masked'})"


def _short(text: str) -> str:
    return _quoted(text[:_AFTER]) + "..." * (len(text) > _AFTER) if text else "nothing"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
