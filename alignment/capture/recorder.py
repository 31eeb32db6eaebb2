"""The one way by which a trainer's tensors reach a dump, on either framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from alignment.capture.adapter import Adapter
from alignment.capture.isolation import Reference
from alignment.capture.slices import Slice
from alignment.capture.stages import Stages
from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import PARAMETER_KINDS, SUMMARY_KINDS, Key
from alignment.dump.model import Shape
from alignment.dump.sketch.arrays import NUMPY
from alignment.dump.sketch.compute import is_sketched
from alignment.dump.writer import DumpWriter, Label
from alignment.errors import AlignError
from alignment.pairing.pairer import Pairer
from alignment.pairing.scaling import factor_between
from alignment.pairing.sites import Layout, Site
from alignment.spec.capture import Selection
from alignment.spec.token_map import TokenMap

if TYPE_CHECKING:
    from alignment.capture.tracing.tracer import Tracer

_GRADIENTS = {"input": "input_grad", "output": "output_grad"}


def _same(values: np.ndarray) -> np.ndarray:
    return values


class View(NamedTuple):
    """How to show a tensor that stacks hold in different forms. Unlike a layout, it may compute."""

    show: Callable[[np.ndarray], np.ndarray]
    back: Callable[[np.ndarray], np.ndarray] = _same  # from the reference's values to the run's own form


AS_IT_IS = View(_same)


def _mapped(site: Site, tokens: TokenMap) -> Site:
    if 1 not in site.layout.sequence_axes:
        return site
    gradient = site.grad_layout and replace(site.grad_layout, tokens=tokens)
    return replace(site, layout=replace(site.layout, tokens=tokens), grad_layout=gradient)


def _in_stretches(sites: Sequence[Site], kind: str, shape: Shape) -> Sequence[Site]:
    if not any(site.layout.tokens for site in sites):
        return sites
    layouts = ((site, each) for site in sites for each in site.layout_of(kind).stretches(shape))
    return [replace(site, layout=layout, grad_layout=None) for site, layout in layouts]


class Recorder:
    """The session keeps `step` and `micro` current. A tap carries on with whatever each method returns.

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
        prefix: str = "",
    ) -> None:
        """With a `prefix`, the rank's pieces are tensors of their own, under names that cannot pass for the whole's."""
        self.adapter, self.writer, self.selection = adapter, writer, selection
        self.reference, self.lifted, self.prefix = reference, lifted, prefix
        self._host = adapter.arrays(None) if writer.sketch else NUMPY
        self.step = 1
        self.micro: int | None = None
        self.tokens: TokenMap | None = None  # of the microbatch at hand, if its rows are packed or split over ranks
        self.paused = False  # taps stay on the model through evaluation, when nothing is to be recorded
        self.in_backward = False
        self.pairers: list[Pairer] = []  # each gives the names of one source: the checkpoint, then the reference
        # By microbatch, the gradient of a counted token's loss. One trainer backpropagates sums and another means,
        # so activation gradients are shown as if it were 1. The run keeps its own scale.
        self.scales: dict[int | None, float] = {}
        self.stages: Stages | None = None
        self.has_token_losses = False
        self.tracer: Tracer | None = None
        self.elsewhere: set[str] = set()  # with a `prefix`, the parameters that only other ranks update
        self._found_scales: dict[tuple[int, int | None], float] = {}

    @property
    def active(self) -> bool:
        """Whether tensors are being kept. Losses and optimizer scalars are, at every step."""
        return not self.paused and self.selection.has_step(self.step)

    @property
    def recomputing(self) -> bool:
        """A forward pass inside a backward pass is a recomputation. It is isolated, but not recorded."""
        return self.in_backward or self.adapter.in_backward()

    def name(self, name: str) -> str:
        for pairer in self.pairers:
            name = pairer.name(name)
        return name

    def values(self, tensor: Any) -> np.ndarray:
        return decode(*self.adapter.export(tensor))

    def observe(self, kind: str, tensor: Any, *sites: Site, view: View | None = None) -> Any:
        """Record a tensor outside autograd: a batch, top-k scores or choices."""
        if not self.active:
            return tensor
        key = Key(self.step, self.micro, kind, "")
        return self._observe(key, tensor, self._paired(key, tensor, sites, view), view, record=not self.recomputing)

    def tap(
        self, kind: str, tensor: Any, *sites: Site, view: View | None = None, gradient_view: View | None = None
    ) -> Any:
        """Record an `input` or `output` now, and its gradient when that arrives, under this step and microbatch."""
        key, record = Key(self.step, self.micro, kind, ""), not self.recomputing
        paired = self._paired(key, tensor, sites, view) if self.active else []
        if not any(self.selection.has_name(site.name) for site in paired):
            return self.adapter.idle(tensor)

        def rescaled(grad: Any) -> Any:
            scale = self._scale(key._replace(kind=_GRADIENTS[kind]), grad, paired, gradient_view)
            shown = grad if scale == 1 else grad / scale
            pinned = self._observe(key._replace(kind=_GRADIENTS[kind]), shown, paired, gradient_view)
            return grad if pinned is shown else pinned if scale == 1 else pinned * scale

        def backward(grad: Any) -> Any:
            return self._traced(key._replace(kind=_GRADIENTS[kind]), grad, paired, lambda: rescaled(grad))

        def forward(value: Any) -> Any:
            return self._observe(key, value, paired, view, record=record)

        return self.adapter.intercept(tensor, forward, backward, shared=kind == "input")

    def parameters(self, kind: str, tensors: Iterable[tuple[Any, Sequence[Site]]], *, record: bool = True) -> None:
        """Record `weight`, `grad` or `updated` tensors, or slices of them. Isolation overwrites them in place."""
        key = Key(self.step, None, kind, "")
        for held, sites in tensors if self.active else ():
            tensor, own = self._of_slice(kind, held, sites) if isinstance(held, Slice) else (held, sites)
            if own and (pinned := self._observe(key, tensor, own, None, record)) is not tensor:
                self.adapter.assign(tensor, pinned)

    def _of_slice(self, kind: str, held: Slice, sites: Sequence[Site]) -> tuple[Any, Sequence[Site]]:
        wanted = [site for site in sites if self.selection.wants(self.step, kind, site.name)]
        own = list(held.sites(kind, wanted, placed=not self.prefix))
        if self.prefix:
            self.elsewhere |= {site.name for site in wanted} - {site.name for site in own}
        return held.values, own

    def scalar(self, kind: str, name: str, value: float, dtype: str, *, micro: int | None = None) -> None:
        """Record a number, given the dtype that it was computed in."""
        key = Key(self.step, micro, kind, self.name(name))
        if not self.paused and self.selection.wants(self.step, kind, key.name):
            site = Site(key.name, name, owner=None if kind in SUMMARY_KINDS else name)
            self.writer.add(self._label(key, site, dtype, ()), encode(np.asarray(value), dtype), self._host)
            if self.tracer:
                self.tracer.number(key._replace(name=self.prefix + key.name), value)

    def pinned(self, kind: str, name: str, value: float, dtype: str) -> float:
        """The number to carry on with: in isolation, the reference's of this step."""
        own, theirs = decode(encode(np.asarray(value), dtype), dtype), np.zeros((), np.float64)
        key = Key(self.step, None, kind, self.prefix + name)
        found = self.reference and self.active and self.reference.overwrite(theirs, key, Layout())
        # Where the reference agrees as far as `dtype` can say, the digits beyond it are not thrown away.
        return float(theirs) if found and theirs != own else value

    def scale_of(self, micro: int | None) -> float:
        """For a backward pass. A pipeline's last stage has found the scale before any other stage's pass begins."""
        if self.stages and micro not in self.scales and (told := self.stages.heard("scale", self.step, micro)):
            self.scales[micro], self.has_token_losses = told, True
        return self.scales.get(micro, 1.0)

    def _scale(self, key: Key, grad: Any, sites: Sequence[Site], view: View | None) -> float:
        """If only one of the two runs has a known loss, the scale comes from the first gradient that both have."""
        scale = self.scale_of(key.micro)
        if not self.reference or self.reference.has_token_losses == self.has_token_losses:
            return scale
        if key[:2] not in self._found_scales and not view:
            raw, dtype = self.adapter.export(grad)
            theirs = self._pinned(key, sites, raw, dtype)
            if theirs is not None and (factor := factor_between(decode(raw, dtype), theirs)):
                self._found_scales[key[:2]] = factor
        return self._found_scales.get(key[:2], 1.0)

    def _paired(self, key: Key, tensor: Any, sites: Sequence[Site], view: View | None) -> Sequence[Site]:
        def read() -> np.ndarray:
            return view.show(self.values(tensor)) if view else self.values(tensor)

        shape = None if view else tuple(tensor.shape)
        if self.tokens:
            sites = [_mapped(site, self.tokens) for site in sites]
        for pairer in self.pairers if key.kind != "batch" else ():
            sites = [new for site in sites for new in pairer.sites(key._replace(name=site.name), site, read, shape)]
        return sites

    def _observe(self, at: Key, tensor: Any, sites: Sequence[Site], view: View | None, record: bool = True) -> Any:
        """`at` has no name: each site gives its own."""
        return self._traced(at, tensor, sites, lambda: self._record_and_pin(at, tensor, sites, view, record))

    def _traced(self, at: Key, tensor: Any, sites: Sequence[Site], observe: Callable[[], Any]) -> Any:
        if not self.tracer:
            return observe()
        return self.tracer.tap([at._replace(name=self.prefix + site.name) for site in sites], tensor, observe)

    def _record_and_pin(self, at: Key, tensor: Any, sites: Sequence[Site], view: View | None, record: bool) -> Any:
        sites = [site for site in sites if self.selection.wants(at.step, at.kind, site.name)]
        reduced = (self.writer.digests_only or self.writer.sketch) and at.kind != "choice"
        if reduced and not (self.reference or view):
            sites = _in_stretches(sites, at.kind, tuple(tensor.shape))
            sites = [site for site in sites if record and not self._reduced(at._replace(name=site.name), tensor, site)]
        if not sites or not (record or self.reference):
            return tensor
        raw, dtype = self.adapter.export(tensor)
        if view:
            shown = view.show(decode(raw, dtype))
            raw, dtype = (shown.astype(np.int64), "int64") if at.kind == "batch" else (encode(shown, dtype), dtype)
        sites = _in_stretches(sites, at.kind, raw.shape)
        for site in sites if record else ():
            self._write(at._replace(name=site.name), site, raw, dtype)
        pinned = self._pinned(at, sites, raw, dtype)
        return tensor if pinned is None else self.adapter.restore(view.back(pinned) if view else pinned, tensor)

    def _write(self, key: Key, site: Site, raw: np.ndarray, dtype: str) -> None:
        piece = np.asarray(site.layout_of(key.kind).select(raw))
        if key.kind == "choice":  # a set has one digest, whatever its order
            piece, dtype = np.sort(piece.astype(np.int64), axis=-1), "int64"
        self.writer.add(self._label(key, site, dtype, piece.shape), piece, self._host)

    def _pinned(self, at: Key, sites: Sequence[Site], raw: np.ndarray, dtype: str) -> np.ndarray | None:
        """The values to carry on with, if isolation has any. Scores are only evidence for the choice."""
        if not self.reference or at.kind == "scores":
            return None
        values, changed = np.array(decode(raw, dtype), order="C"), False
        for site in sites:
            layout = site.layout_of(at.kind)
            key = at._replace(name=self.prefix + site.name)
            changed |= self.reference.overwrite(values, key, Layout(layout.select) if self.prefix else layout)
        return values if changed else None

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
        layout, owner = site.layout_of(key.kind), site.owner_of(key.kind)
        place = None if self.prefix else layout.place(shape)
        key = key._replace(name=self.prefix + key.name)
        return Label(key, dtype, site.native, place, layout.sequence_axes, owner and self.prefix + owner)
