"""Isolation: a tap records its own result, then passes on the reference's."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from alignment.dump.dtypes import is_float
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.dump.reader import open_dump
from alignment.errors import AlignError
from alignment.files import read_json_object
from alignment.pairing.experts import Experts
from alignment.pairing.filling import fill
from alignment.pairing.scaling import has_token_losses
from alignment.pairing.sites import Layout


def open_reference(path: Path) -> Dump:
    dump = open_dump(path)
    if not all(tensor.has_values for tensor in dump.tensors.values()):
        kept = "sketches" if any(tensor.is_sketched for tensor in dump.tensors.values()) else "digests"
        raise AlignError(f"{path}: holds {kept} only, and isolation needs values")
    return dump


class Reference:
    def __init__(self, dump: Dump, one_sided: str = "", *, traced: bool = False) -> None:
        """A `traced` run gets zeros for padding that the dump lacks, so that both sides have the same numbers."""
        self.dump, self._traced = dump, traced
        self._left_alone = set(map(tuple, read_json_object(Path(one_sided))["taps"])) if one_sided else set()
        self._experts = Experts(dump)
        self.used = False
        self.has_token_losses = has_token_losses(dump)

    def weights(self) -> dict[str, Tensor]:
        """The parameters to pair with: none if the first step was not captured, or if the names are this run's own."""
        if self.dump.info.get("own_names"):
            return {}
        return {key.name: tensor for key, tensor in self.dump.tensors.items() if key[:3] == (1, None, "weight")}

    def overwrite(self, native: np.ndarray, key: Key, layout: Layout) -> bool:
        """Put this rank's share of the reference's tensor into `native`, a C-ordered array of values.

        Returns False, and the run keeps its own result, if the reference has nothing usable: no such tensor,
        another shape, or a NaN that would only spread.
        """
        if self._experts.wants(key):
            self._experts.see(key, np.asarray(layout.select(native)))
        tensor = None if key[2:] in self._left_alone or self._experts.holds(*key[2:]) else self.dump.tensors.get(key)
        if tensor is None or not tensor.has_values or (is_float(tensor.dtype) and tensor.finite is False):
            return False
        found = fill(native, layout, tensor, clear_padding=self._traced and is_float(tensor.dtype))
        self.used |= found and key.kind != "optimizer"
        return found
