"""Experts that get their tokens in a different order than on the first side, or that also get other tokens.

Their rows cannot be compared one by one. Their parameters' gradients and the module around them still are.
"""

from __future__ import annotations

import re

import numpy as np

from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.pairing.words import ancestors, leaf, parent

KINDS = ("input", "output", "input_grad", "output_grad")
_MEMBER = re.compile(r"\.\d+(?=[.#]|$)")
_ROWS = 64  # so many of an input's rows are looked for among the reference's


class Experts:
    """The reference's lists of modules that are called experts, or stand beside a top-k."""

    def __init__(self, reference: Dump) -> None:
        self._tensors = reference.tensors
        choosers = {key.name.partition("#")[0] for key in self._tensors if key.kind == "choice"}
        self._blocks = choosers | set(map(parent, choosers))
        self._around = {module for name in choosers for module in ancestors(name)}  # such as the list of layers
        self._entries: dict[str, str] = {}  # the first tap of each list's members, which the tokens go into
        self.unlike: set[str] = set()  # the lists whose rows do not correspond

    def _list_of(self, name: str) -> str | None:
        for member in _MEMBER.finditer(name):
            members = name[: member.start()]
            if "expert" in leaf(members) or (parent(members) in self._blocks and members not in self._around):
                return members
        return None

    def wants(self, key: Key) -> bool:
        """Whether `see` has anything to learn from this tensor."""
        members = self._list_of(key.name) if key.kind == "input" else None
        if members is None or members in self.unlike:
            return False
        inner = key.name.partition("#")[0][len(members) + 1 :].partition(".")[2]
        return self._entries.setdefault(members, inner) == inner

    def see(self, key: Key, ours: np.ndarray) -> None:
        theirs = self._tensors.get(key)
        # One side may skip an expert that has no token.
        if theirs.has_values and _are_other_rows(ours, theirs) if theirs else not ours.size:
            self.unlike.add(self._list_of(key.name) or "")

    def holds(self, kind: str, name: str) -> bool:
        return bool(self.unlike) and kind in KINDS and self._list_of(name) in self.unlike


def _are_other_rows(ours: np.ndarray, tensor: Tensor) -> bool:
    if min(ours.ndim, len(tensor.shape)) != 2 or ours.shape[-1] != tensor.shape[-1]:
        return False
    if ours.size != tensor.size or not ours.size:
        return ours.size != tensor.size
    ours, theirs = (each.reshape(-1, ours.shape[-1]).astype(np.float64) for each in (ours, tensor.read()))
    with np.errstate(all="ignore"):
        for at in range(0, len(ours), -(-len(ours) // _ROWS)):
            if np.array_equal(ours[at], theirs[at]):
                continue
            far = np.linalg.norm(theirs - ours[at], axis=-1)
            if 4 * far.min() < far[at] > 0.1 * np.linalg.norm(ours[at]):
                return True
    return False


def unlike_taps(a: Dump, b: Dump) -> set[tuple[str, str]]:
    """The taps that lie in such experts. Call it once the two dumps have the same names."""
    found = set()
    for reference, other in ((a, b), (b, a)):
        experts = Experts(reference)
        for key, tensor in other.tensors.items():
            if (other is b or not tensor.size) and tensor.has_values and experts.wants(key):
                experts.see(key, tensor.read())
        if experts.unlike:
            found |= {key[2:] for dump in (a, b) for key in dump.tensors if experts.holds(*key[2:])}
    return found
