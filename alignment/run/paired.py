"""A case's dumps as they are compared: under the reference's names, and with only the taps that both sides have."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from alignment.dump.model import Dump
from alignment.files import write_atomic
from alignment.pairing.dumps import pair_dumps
from alignment.pairing.renaming import rename


class Paired:
    def __init__(self, free: Sequence[Dump]) -> None:
        """`free` is the reference's run and the other side's, and then the same lifted, if the case is not."""
        self._reference = free[-2]
        self.free = [dump for pair in zip(free[::2], free[1::2], strict=True) for dump in pair_dumps(*pair)]
        self._one_sided = {key[2:] for dump in self.free[-2:] for key in dump.unpaired}

    def write_one_sided(self, path: Path) -> None:
        """A side that took the reference's tensor where the other cannot would compute from other inputs."""
        write_atomic(path, json.dumps({"taps": sorted(self._one_sided)}))

    def later(self, dump: Dump, *, own_names: bool) -> Dump:
        """A further run. An isolated one has taken the reference's names already."""
        dump = rename(self._reference, dump).dump if own_names else dump
        aside = {key: tensor for key, tensor in dump.tensors.items() if key[2:] in self._one_sided}
        kept = {key: tensor for key, tensor in dump.tensors.items() if key not in aside}
        return dataclasses.replace(dump, tensors=kept, unpaired=aside)
