"""One rank's capture of a loop that is not ours: its steps and microbatches, told from what the loop calls."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from alignment.attach.buffers import UnrecordedBuffers, note_about
from alignment.attach.losses import Losses
from alignment.attach.mapped import MappedTaps
from alignment.attach.recording import PausingRecorder, PieceReference, PieceWriter, ScalingAdapter
from alignment.attach.subject import Parameters, Subject
from alignment.capture.isolation import open_reference
from alignment.capture.provenance import process_facts
from alignment.capture.selection import Selection
from alignment.case.taps import taps_of
from alignment.errors import AlignError
from alignment.pairing.name_maps import map_for
from alignment.pairing.sites import BATCH_FIRST, Site
from alignment.patches import registry as patches
from alignment.spec.capture import CaptureOptions

_NARROW = ("bfloat16", "float16")


class Session:
    def __init__(self, options: CaptureOptions, subject: Subject) -> None:
        self.options, self.subject = options, subject
        self.merged = subject.merges and options.ranks is None
        self._prefix = "" if self.merged else f"rank{subject.rank}."
        self.adapter = ScalingAdapter(subject.adapter)
        self.recorder = self._open()
        self.settings, self.losses = self.recorder.settings, Losses(self)
        self.rows: tuple[int, ...] = ()  # the shape of the token ids at hand
        self.in_forward = self.done = False
        self._notes: dict[str, None] = {}
        self._parameters: Parameters = []
        self._buffers: list[UnrecordedBuffers] = []
        self._forwards: collections.Counter[object] = collections.Counter()  # of this step, by pipeline chunk
        self._calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self._repeats: collections.Counter[tuple[str, str]] = collections.Counter()
        self._gradients_recorded = False
        self._dtypes: collections.Counter[str] = collections.Counter()
        self._facts = subject.facts()
        if not self.merged:
            self.note("each rank's pieces are kept apart under `rankN.`: compare only runs of the same layout")

    def _open(self) -> PausingRecorder:
        options, subject = self.options, self.subject
        ranks = options.ranks or range(subject.world_size)
        model = subject.architecture
        taps = tuple(taps_of(model, indexer_loss=subject.indexer_loss)) if model else None
        selection = Selection(options.steps, options.include, options.exclude, taps, options.digests_only)
        self._reference = (
            PieceReference(open_reference(Path(options.isolate)), self._prefix) if options.isolate else None
        )
        place = {"rank": ranks.index(subject.rank), "world_size": len(ranks), "stage": subject.stage}
        writer = PieceWriter(
            Path(options.out), **place, run=options.run, digests_only=options.digests_only, sketch=options.sketch
        )
        writer.prefix = self._prefix
        return PausingRecorder(self.adapter, writer, selection, reference=self._reference, lifted=options.lift)

    def note(self, text: str) -> None:
        self._notes[text] = None

    def add(self, subject: Subject) -> None:
        """Tap the model, or one more chunk of it."""
        for name, tensor in subject.model.named_parameters():
            dtype = str(tensor.dtype).rpartition(".")[2]
            self._dtypes[dtype] += 1
            if self.options.lift and dtype in _NARROW:
                raise AlignError(f"lifting needs a float32 recipe, but {name} is {dtype}; turn bf16 and fp16 off")
        if self.options.lift:
            subject.lift()
        if subject.architecture:
            parameters = subject.attach_known(self)
        else:
            parameters = MappedTaps(subject, map_for(type(subject.model), self.options.names), self).attach()
        self._parameters += parameters
        self._buffers.append(UnrecordedBuffers(subject, parameters))
        subject.prepare(self)
        # Not a hook, since Paddle's pipeline calls `forward` itself. Nor `setattr`, which PaddleFormers overrides.
        forward = functools.partial(self._forward, subject, parameters, subject.model.forward)
        vars(subject.model)["forward"] = functools.update_wrapper(forward, subject.model.forward)

    def _forward(
        self, subject: Subject, parameters: Parameters, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        recorder = self.recorder
        if self.done or self.in_forward or recorder.recomputing:
            return original(*args, **kwargs)
        training, paused = subject.is_training(), recorder.paused
        recorder.paused, self.in_forward = not training, True
        try:
            if training:
                self._begin_microbatch(subject, parameters, args, kwargs)
            return original(*args, **kwargs)
        finally:
            recorder.paused, self.in_forward = paused and not training, False

    def _begin_microbatch(self, subject: Subject, parameters: Parameters, args: Any, kwargs: Mapping[str, Any]) -> None:
        chunk = subject, kwargs.get("chunk_id") or 0  # Paddle's pipeline keeps its chunks in one model
        earlier = self._forwards[chunk]
        self._forwards[chunk] += 1
        self._calls.clear()
        self.move_to(earlier * subject.data_size + subject.data_rank)
        if not earlier and not chunk[1]:
            self.recorder.parameters("weight", parameters)
        first = args[0] if args else None
        ids = first.get("input_ids") if isinstance(first, Mapping) else kwargs.get("input_ids", first)
        ids = subject.as_int64(ids) if isinstance(ids, subject.tensor_type) else None
        self.rows = () if ids is None else tuple(ids.shape)
        if ids is not None and chunk == (self.subject, 0):
            self.recorder.observe("batch", ids, Site("input_ids", "input_ids", BATCH_FIRST))

    def move_to(self, microbatch: int) -> None:
        """`microbatch` is the place in the global batch. A rank that is kept apart counts only its own."""
        self.recorder.micro = self.adapter.micro = microbatch // (1 if self.merged else self.subject.data_size)

    def call_suffix(self, kind: str, native: str) -> str:
        """Nothing for a module's first call in a microbatch, then `#2` and so on. A recomputation counts afresh."""
        if self.recorder.paused:
            return ""
        key, counts = (kind, native), self._repeats if self.recorder.recomputing else self._calls
        counts[key] += 1
        call = (counts[key] - 1) % max(self._calls[key], 1) + 1
        return f"#{call}" if call > 1 else ""

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Whatever runs forward within a backward pass is a recomputation."""
        outer, self.recorder.recomputing = self.recorder.recomputing, True
        try:
            yield
        finally:
            self.recorder.recomputing = outer

    def record_gradients(self) -> None:
        """Before they are clipped, or else before the optimizer's step."""
        if self.recorder.active and not self._gradients_recorded:
            self._gradients_recorded = True
            gradients = ((self.subject.gradient(tensor), sites) for tensor, sites in self._parameters)
            self.recorder.parameters("grad", ((grad, sites) for grad, sites in gradients if grad is not None))

    def before_update(self, optimizer: Any) -> None:
        if not self._forwards:
            raise AlignError(
                f"an optimizer stepped after step {self.recorder.step - 1} without a forward pass in training mode; "
                "a loop that steps several optimizers cannot be followed"
            )
        self.recorder.micro = None
        self.losses.record_step()
        self.record_gradients()
        settings = self.subject.optimizer_settings(optimizer)
        self.recorder.scalar("optimizer", "optimizer.lr", float(settings.pop("lr")), "float64")
        if self.recorder.step == 1:
            self.settings["optimizer"] = settings
            own = {id(tensor) for tensor, _ in self._parameters}
            if others := sum(id(tensor) not in own for tensor in self.subject.optimized(optimizer)):
                self.note(f"the optimizer also updates {others} tensors outside the model, which were left out")

    def after_update(self, optimizer: Any) -> None:
        recorder = self.recorder
        if recorder.active:
            recorder.pin("updated", ((self.subject.master(each, optimizer), each, at) for each, at in self._parameters))
        self.done = recorder.step == self.options.last_step
        recorder.step, recorder.paused, self._gradients_recorded = recorder.step + 1, True, False
        self._forwards.clear()
        self.adapter.scales.clear()

    def finish(self, into: Path | None = None) -> None:
        options, steps = self.options, self.recorder.step - 1
        try:
            self._check_complete(steps)
        except AlignError:
            self.abandon()
            raise
        self.done = self.recorder.paused = True
        if unreached := self.recorder.unreached():
            self.note(
                f"{len(unreached)} taps were left out, since their modules never ran; the first is {unreached[0]}"
            )
        if changed := [name for buffers in self._buffers for name in buffers.changed()]:
            self.note(note_about(changed))
        if options.pad_multiple and "accuracy.padding" not in patches.applied():
            self.note("the padding multiple was not applied: only ms-swift's padding is patched")
        info = {
            "side": options.side or self.subject.framework,
            "backend": "capture",
            "precision": "lifted" if options.lift else self._dtypes.most_common(1)[0][0],
            "model": type(self.subject.model).__name__,
            "isolated": self._reference is not None,
            **self._facts,
            **process_facts(),
            "patches": patches.applied(),
            "notes": list(self._notes),
        }
        self.recorder.writer.finish(
            info, {self._prefix + name: each for name, each in self.settings.items()}, into=into
        )

    def abandon(self) -> None:
        self.done = self.recorder.paused = True
        self.recorder.writer.abandon()

    def _check_complete(self, steps: int) -> None:
        options = self.options
        if not steps:
            raise AlignError(f"no optimizer stepped after {type(self.subject.model).__name__} ran in training mode")
        if self._forwards:
            raise AlignError(f"step {steps + 1} began and was never finished; make step {steps} the last to record")
        if (wanted := max(options.last_step or 0, *options.steps or (0,))) > steps:
            raise AlignError(f"step {wanted} was asked for, but training ended after step {steps}")
        if self._reference and not self._reference.pinned:
            raise AlignError(
                f"{options.isolate}: has no tensor of this run's names and shapes, so nothing was isolated"
            )
