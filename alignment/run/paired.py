"""A case's dumps as they are compared: under the reference's names, and with only the taps that both sides have."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from alignment.dump.model import Dump
from alignment.files import write_atomic
from alignment.pairing.dumps import pair_dumps
from alignment.pairing.padding import without_padding
from alignment.pairing.renaming import rename


class Paired:
    def __init__(self, free: Sequence[Dump]) -> None:
        """`free` is the reference's run and the other side's, and then the same lifted, if the case is not."""
        self._reference = free[-2]
        self.free = [dump for pair in zip(free[::2], free[1::2], strict=True) for dump in pair_dumps(*pair)]
        self._one_sided = {key[2:] for dump in self.free[-2:] for key in dump.unpaired}
        if len(free) > 2:
            first, second = map(self._with_input_gradients, self.free[:2])
            in_order = {key: first.tensors[key] for key in free[0].tensors if key in first.tensors}
            self.free[:2] = dataclasses.replace(first, tensors=in_order | first.tensors), second

    def _with_input_gradients(self, dump: Dump) -> Dump:
        """A run that must not change any bit may lack some input gradients, which its isolated runs have."""
        back = {
            key: tensor
            for key, tensor in dump.unpaired.items()
            if key.kind == "input_grad" and key[2:] not in self._one_sided
        }
        aside = {key: tensor for key, tensor in dump.unpaired.items() if key not in back}
        return dataclasses.replace(dump, tensors=dump.tensors | back, unpaired=aside) if back else dump

    def write_one_sided(self, path: Path) -> None:
        """A side that took the reference's tensor where the other cannot would compute from other inputs."""
        write_atomic(path, json.dumps({"taps": sorted(self._one_sided)}))

    def later(self, dump: Dump, *, own_names: bool) -> Dump:
        """A further run. An isolated one has taken the reference's names already."""
        dump = rename(self._reference, dump).dump if own_names else dump
        dump = without_padding(self.free[-2], dump)[1]
        aside = {key: tensor for key, tensor in dump.tensors.items() if key[2:] in self._one_sided}
        kept = {key: tensor for key, tensor in dump.tensors.items() if key not in aside}
        return dataclasses.replace(dump, tensors=kept, unpaired=aside)
