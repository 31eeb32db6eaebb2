"""Two trainers' dumps, made ready to be compared key by key."""

from __future__ import annotations

from alignment.dump.model import Dump
from alignment.pairing.one_sided import set_aside, set_experts_aside
from alignment.pairing.padding import without_padding
from alignment.pairing.renaming import rename
from alignment.pairing.resuming import line_up
from alignment.pairing.scaling import to_one_scale


def is_of_trainer(dump: Dump) -> bool:
    return dump.format == "dump" and bool(dump.info.get("backend"))


def pair_dumps(a: Dump, b: Dump) -> tuple[Dump, Dump]:
    """`b` under the names, layouts and steps of `a`, and each without the taps that the other lacks.

    Anything but two trainers' dumps comes back as it is. The arguments are never changed.
    """
    if not (is_of_trainer(a) and is_of_trainer(b)):
        return a, b
    a, b = line_up(a, b)
    return set_aside(*to_one_scale(*set_experts_aside(*without_padding(a, rename(a, b).dump))))
