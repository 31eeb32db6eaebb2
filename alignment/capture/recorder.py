"""The one way by which a training loop's tensors reach a dump, on either framework."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from alignment.capture.adapter import Adapter
from alignment.capture.isolation import Reference
from alignment.capture.selection import Selection
from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import PARAMETER_KINDS, SUMMARY_KINDS, Key
from alignment.dump.model import Shape
from alignment.dump.sketch.arrays import NUMPY
from alignment.dump.sketch.compute import is_sketched
from alignment.dump.writer import DumpWriter, Label
from alignment.errors import AlignError
from alignment.pairing.sites import Site


class Recorder:
    """The loop keeps `step` and `micro` current, and carries on with whatever each method returns.

    That is the argument itself, unless the run is isolated against a `reference`.
    """

    def __init__(
        self,
        adapter: Adapter,
        writer: DumpWriter,
        selection: Selection,
        *,
        reference: Reference | None = None,
        lifted: bool = False,
    ) -> None:
        self.adapter, self.writer, self.selection = adapter, writer, selection
        self.reference, self.lifted = reference, lifted
        self._host = adapter.arrays(None) if writer.sketch else NUMPY
        self.step = 1
        self.micro: int | None = None
        self.recomputing = False  # a forward pass is being repeated for its backward: pin it, but do not record it
        self.settings: dict[str, dict[str, Any]] = {}  # module name -> what could explain a difference, such as eps

    @property
    def active(self) -> bool:
        """Whether this step's tensors are kept. Losses and optimizer scalars always are."""
        return self.selection.has_step(self.step)

    def wants(self, kind: str, name: str) -> bool:
        return self.selection.wants(self.step, kind, name)

    def observe(self, kind: str, tensor: Any, *sites: Site) -> Any:
        """Record a tensor outside autograd: a batch, top-k scores or choices, a loss term."""
        return self._observe(self.step, self.micro, kind, tensor, sites, record=not self.recomputing)

    def tap(self, kind: str, tensor: Any, *sites: Site) -> Any:
        """Record an `input` or `output` now, and its gradient when that arrives, under this step and microbatch."""
        if not any(self.wants(each, site.name) for site in sites for each in (kind, f"{kind}_grad")):
            return tensor
        step, micro, record = self.step, self.micro, not self.recomputing
        return self.adapter.intercept(
            tensor,
            lambda value: self._observe(step, micro, kind, value, sites, record=record),
            lambda grad: self._observe(step, micro, f"{kind}_grad", grad, sites),
        )

    def watch(self, module: Any, inputs: Sequence[Site], outputs: Sequence[Site]) -> None:
        """Tap every call of a module."""
        self.adapter.hook(
            module,
            (lambda tensor: self.tap("input", tensor, *inputs)) if inputs else None,
            (lambda tensor: self.tap("output", tensor, *outputs)) if outputs else None,
        )

    def parameters(self, kind: str, tensors: Iterable[tuple[Any, Sequence[Site]]]) -> None:
        """Record `weight`, `grad` or `updated` tensors. Isolation overwrites them in place."""
        if not self.active:
            return
        for tensor, sites in tensors:
            pinned = self._observe(self.step, None, kind, tensor, sites)
            if pinned is not tensor:
                self.adapter.assign(tensor, pinned)

    def scalar(self, kind: str, name: str, value: float, dtype: str, *, micro: int | None = None) -> float:
        """Record a `loss` or `optimizer` number, given the dtype that it was computed in."""
        raw = encode(np.asarray(value), dtype)
        pinned = self._record(self.step, micro, kind, raw, dtype, [Site(name, name)], not self.recomputing)
        # Where the reference agrees as far as `dtype` can say, the digits beyond it are not thrown away.
        return value if pinned is None or pinned == decode(raw, dtype) else float(pinned)

    def _observe(
        self, step: int, micro: int | None, kind: str, tensor: Any, sites: Sequence[Site], record: bool = True
    ) -> Any:
        sites = [site for site in sites if self.selection.wants(step, kind, site.name)]
        if not sites:
            return tensor
        if (
            (self.writer.digests_only or self.writer.sketch)
            and not self.reference
            and kind not in ("choice", *SUMMARY_KINDS)
        ):
            sites = [
                site for site in sites if record and not self._reduced(Key(step, micro, kind, site.name), tensor, site)
            ]
            if not sites:
                return tensor
        raw, dtype = self.adapter.export(tensor)
        pinned = self._record(step, micro, kind, raw, dtype, sites, record)
        return tensor if pinned is None else self.adapter.restore(pinned, tensor)

    def _record(
        self, step: int, micro: int | None, kind: str, raw: np.ndarray, dtype: str, sites: Sequence[Site], record: bool
    ) -> np.ndarray | None:
        """Write each site's piece, and return the values to carry on with if isolation has changed them."""
        pinned, changed = None, False
        for site in sites:
            key = Key(step, micro, kind, site.name)
            layout = site.layout_of(kind)
            if record:
                piece = np.asarray(layout.select(raw))
                if kind == "choice":
                    piece = np.sort(piece.astype(np.int64), axis=-1)  # a set has one digest, whatever its order
                self.writer.add(
                    self._label(key, site, "int64" if kind == "choice" else dtype, piece.shape), piece, self._host
                )
            # Scores are only evidence for the choice, which is what gets pinned.
            if self.reference and kind != "scores" and self.selection.has_step(step):
                pinned = np.array(decode(raw, dtype), order="C") if pinned is None else pinned
                changed |= self.reference.overwrite(pinned, key, layout)
        return pinned if changed else None

    def _reduced(self, key: Key, tensor: Any, site: Site) -> bool:
        """Record a digest or a sketch without copying the tensor from its accelerator, if that can be done."""
        select = site.layout_of(key.kind).select
        try:
            found = self.adapter.digest(tensor, select)
        except (TypeError, AttributeError):  # the layout moves elements in a way that only numpy knows
            return False
        if not found or (self.writer.sketch and not is_sketched(key.kind, found.dtype, found.shape)):
            return False
        label = self._label(key, site, found.dtype, found.shape)
        if self.writer.sketch:
            arrays = self.adapter.arrays(tensor)
            self.writer.add_sketch(label, found.shape, found.digest, lambda: select(arrays.put(tensor)), arrays)
        else:
            self.writer.add_digest(label, found.shape, found.digest, found.finite)
        return True

    def _label(self, key: Key, site: Site, dtype: str, shape: Shape) -> Label:
        # A parameter's dtype is the model's own choice, and is compared; an activation's shows a missed cast.
        if self.lifted and dtype == "float32" and key.kind not in PARAMETER_KINDS:
            raise AlignError(f"{key} is still float32 in a lifted run: the lift missed a cast in {site.native}")
        layout, tap = site.layout_of(key.kind), self.selection.tap_by_name.get(site.name)
        owner = tap.owner_of(key.kind) if tap else None
        return Label(key, dtype, site.native, layout.place(shape), layout.sequence_axes, owner)
