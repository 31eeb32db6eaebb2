"""Which rows of two sides show the same sample, whatever their templates wrap it in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from alignment.spec.drawn import Row

_GRAM = 5
_ALIKE = 0.6  # the share of the shorter row's own text that two renderings of one sample have in common


def pair_rows(ours: Sequence[Row], theirs: Sequence[Row]) -> dict[int, int]:
    """Which of their rows shows the same sample as each of ours."""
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
