"""The recorder, adapter and writer for a loop that does not know that it is being recorded."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from alignment.capture.adapter import Adapter, Transform
from alignment.capture.isolation import Reference
from alignment.capture.recorder import Recorder
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.dump.writer import DumpWriter, Label
from alignment.pairing.sites import Layout, Site


class PausingRecorder(Recorder):
    """Taps stay on the model through evaluation and after the last step, when nothing is to be recorded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.paused = True
        self._offered: set[str] = set()

    def unreached(self) -> list[str]:
        """The taps that never ran, though the module around them did. Another pipeline stage's are not among them."""
        names = self.selection.tap_by_name.keys() - self._offered
        return sorted(name for name in names if name.rpartition(".")[0] in self._offered)

    @property
    def active(self) -> bool:
        return not self.paused and super().active

    def wants(self, kind: str, name: str) -> bool:
        return not self.paused and super().wants(kind, name)

    def tap(self, kind: str, tensor: Any, *sites: Site) -> Any:
        self._offered.update(site.name for site in sites)
        return super().tap(kind, tensor, *sites)

    def observe(self, kind: str, tensor: Any, *sites: Site) -> Any:
        self._offered.update(site.name for site in sites)
        return tensor if self.paused else super().observe(kind, tensor, *sites)

    def scalar(self, kind: str, name: str, value: float, dtype: str, *, micro: int | None = None) -> float:
        return value if self.paused else super().scalar(kind, name, value, dtype, micro=micro)

    def pin(self, kind: str, tensors: Iterable[tuple[Any, Any, Sequence[Site]]]) -> None:
        """`parameters`, for master weights: each comes with the model's copy, which isolation has to refresh."""
        for master, copy, sites in tensors:
            self.parameters(kind, [(master, sites)])
            if self.reference and master is not copy:
                self.adapter.assign(copy, self.adapter.restore(self.adapter.export(master)[0], copy))


class ScalingAdapter:
    """Shows the recorder each activation's gradient as if a counted token's loss had gradient 1.

    One trainer backpropagates sums and another means, and both make up for it later. The run keeps its own scale.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.plain = adapter
        self.export, self.digest, self.restore = adapter.export, adapter.digest, adapter.restore
        self.assign, self.hook, self.arrays = adapter.assign, adapter.hook, adapter.arrays
        self.micro: int | None = None
        self.scales: dict[int | None, float] = {}  # by microbatch: the gradient of a token's loss

    def intercept(self, tensor: Any, forward: Transform, backward: Transform) -> Any:
        micro = self.micro

        def scaled(grad: Any) -> Any:
            if (scale := self.scales.get(micro, 1.0)) == 1:
                return backward(grad)
            shown = grad / scale
            pinned = backward(shown)
            return grad if pinned is shown else pinned * scale

        return self.plain.intercept(tensor, forward, scaled)


def _of_rank(key: Key, prefix: str) -> Key:
    return key._replace(name=prefix + key.name)


class PieceWriter(DumpWriter):
    """Writes a rank's pieces as tensors of their own, under names that can never pass for the whole's."""

    prefix = ""

    def _write_record(self, label: Label, *content: Any) -> None:
        owner = label.owner and self.prefix + label.owner
        apart = dataclasses.replace(label, key=_of_rank(label.key, self.prefix), place=None, owner=owner)
        super()._write_record(apart if self.prefix else label, *content)


class PieceReference(Reference):
    def __init__(self, dump: Dump, prefix: str) -> None:
        super().__init__(dump)
        self._prefix = prefix
        self.pinned = 0

    def overwrite(self, native: np.ndarray, key: Key, layout: Layout) -> bool:
        found = super().overwrite(
            native, _of_rank(key, self._prefix), Layout(layout.select) if self._prefix else layout
        )
        self.pinned += found
        return found
