"""One rank's capture of a trainer. Its steps and microbatches are recognised from what the trainer calls."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from alignment.capture.adapter import Call
from alignment.capture.batch import fields_of, record_batch
from alignment.capture.buffers import UnrecordedBuffers, note_about
from alignment.capture.copies import marked
from alignment.capture.documents import token_map
from alignment.capture.float_data import wide_data
from alignment.capture.isolation import Reference, open_reference
from alignment.capture.objective import Objective
from alignment.capture.parameters import Names, Parameter, find_parameters
from alignment.capture.provenance import process_facts
from alignment.capture.recorder import Recorder
from alignment.capture.resume import Resume
from alignment.capture.roles.attach import attach_taps
from alignment.capture.slices import local
from alignment.capture.stack import Stack
from alignment.capture.taps import Scope, Taps
from alignment.capture.tracing.lines import definition_of
from alignment.capture.tracing.tracer import Tracer
from alignment.capture.update import Update
from alignment.dump.checkpoint import open_checkpoint
from alignment.dump.classes import OPTIMIZER, Definition, write_classes
from alignment.dump.writer import DumpWriter
from alignment.errors import AlignError
from alignment.pairing.pairer import Pairer
from alignment.patches import registry as patches
from alignment.spec.capture import CaptureOptions

_NARROW = ("bfloat16", "float16")


class Session:
    def __init__(self, options: CaptureOptions, stack: Stack) -> None:
        self.options, self.stack = options, stack
        self.merged = stack.merges and options.ranks is None
        self.info: dict[str, Any] = {"backend": "capture", **stack.facts()}
        self.recorder = self._open()
        self.recorder.paused, self.recorder.step = True, options.first_step
        self.resume = Resume(self)
        self.recorder.tracer = Tracer(self) if options.trace else None
        self.objective, self.update = Objective(self), Update(self)
        self.parameters: list[Parameter] = []
        self.settings: dict[str, dict[str, Any]] = {}  # module name -> what could explain a difference, such as eps
        self.scopes: list[Scope] = []
        self.rows: tuple[int, ...] = ()  # the shape of the token ids at hand
        self.in_forward = self.in_step = self.done = self.has_labels = False
        self._notes: dict[str, None] = {}
        self._taps: dict[int, Taps] = {}  # by each of its modules
        self._classes: dict[str, Definition] = {}
        self._buffers: list[UnrecordedBuffers] = []
        self._forwards: collections.Counter[object] = collections.Counter()  # of this step, by pipeline chunk
        self._calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self._repeats: collections.Counter[tuple[str, str]] = collections.Counter()
        if not self.merged:
            self.note("each rank's shards are kept separately as `rankN.NAME`: compare only runs of the same layout")

    def _open(self) -> Recorder:
        options, stack = self.options, self.stack
        ranks = options.ranks or range(stack.world_size)
        dump = open_reference(Path(options.isolate)) if options.isolate else None
        reference = Reference(dump, options.one_sided, traced=bool(options.trace)) if dump else None
        place = {"rank": ranks.index(stack.rank), "world_size": len(ranks), "stage": stack.stage}
        writer = DumpWriter(
            Path(options.out), **place, run=options.run, digests_only=options.digests_only, sketch=options.sketch
        )
        prefix = "" if self.merged else f"rank{stack.rank}."
        recorder = Recorder(stack.adapter, writer, options, reference=reference, lifted=options.lift, prefix=prefix)
        recorder.stages = stack.stages
        if options.checkpoint and stack.is_library and self.merged:
            recorder.pairers.append(Pairer(open_checkpoint(Path(options.checkpoint))))
            self.info["placed_by_checkpoint"] = True
        if reference and self.merged and (weights := reference.weights()):
            recorder.pairers.append(Pairer(weights, reference.dump))
        return recorder

    def note(self, text: str) -> None:
        self._notes[text] = None

    def add(self, stack: Stack) -> None:
        """Tap the model, or one more chunk of it."""
        self._settle_precision(stack)
        names = Names(stack, self.options.names)
        self.parameters += (parameters := find_parameters(names, self.recorder, self.resume))
        self._buffers.append(UnrecordedBuffers(stack, parameters))
        self._classes |= {native: definition_of(module, "forward") for native, module in stack.modules.items()}
        taps = Taps(self, names)
        self._taps |= dict.fromkeys(map(id, stack.modules.values()), taps)
        attach_taps(taps)
        # Not a hook, since Paddle's pipeline calls `forward` itself. Nor `setattr`, which PaddleFormers overrides.
        forward = functools.partial(self._forward, taps, parameters, stack.root.forward)
        vars(stack.root)["forward"] = marked(functools.update_wrapper(forward, stack.root.forward))
        stack.attach(self, taps)

    def taps_of(self, module: Any) -> Taps:
        return self._taps[id(module)]

    def _settle_precision(self, stack: Stack) -> None:
        dtypes = {name: stack.adapter.dtype(tensor) for name, tensor in stack.model.named_parameters()}
        usual = collections.Counter(dtypes.values()).most_common(1)[0][0]
        self.info.setdefault("precision", "lifted" if self.options.lift else usual)
        if not self.options.lift:
            return
        if usual in _NARROW:
            name = next(name for name, dtype in dtypes.items() if dtype == usual)
            raise AlignError(f"lifting needs a float32 recipe, but {name} is {usual}; turn bf16 and fp16 off")
        if missed := stack.lift():
            more = f" and {len(missed) - 1:,} more" if len(missed) > 1 else ""
            self.note(f"the lift missed a constant, which keeps its float32 rounding: {missed[0]}{more}")

    def _forward(
        self, taps: Taps, parameters: list[Parameter], original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        recorder = self.recorder
        if self.options.lift and not self.stack.is_library:
            args, kwargs = wide_data(recorder.adapter.widen, (args, kwargs))
        if self.done or self.in_forward or recorder.recomputing:
            return original(*args, **kwargs)
        training, paused = taps.stack.is_training(), recorder.paused
        recorder.paused, self.in_forward = not training, True
        try:
            if not training:
                return original(*args, **kwargs)
            args, kwargs = self._begin_microbatch(taps, parameters, (args, kwargs))
            result = original(*args, **kwargs)
            self.objective.terms_of(result)
            self._return_here_in_backward(taps, result)
            return result
        finally:
            recorder.paused, self.in_forward = paused and not training, False

    def _begin_microbatch(self, taps: Taps, parameters: list[Parameter], call: Call) -> Call:
        stack, recorder = taps.stack, self.recorder
        chunk = stack, call[1].get("chunk_id") or 0  # Paddle's pipeline keeps its chunks in one model
        earlier = self._forwards[chunk]
        self._forwards[chunk] += 1
        self._calls.clear()
        self.scopes.clear()
        # Its place in the global batch. A rank that is kept apart counts only its own.
        recorder.micro = earlier * stack.data_size + stack.data_rank if self.merged else earlier
        recorder.writer.virtual_stage = stack.virtual_stage(chunk[1])
        if not earlier and not chunk[1]:
            recorder.parameters("weight", ((self.stack.weight(each.tensor), each.sites) for each in parameters))
            copies = ((copy, each.sites) for each in parameters if (copy := stack.gathered(each.tensor)) is not None)
            recorder.parameters("weight", copies, record=False)
        if recorder.tracer:
            recorder.tracer.begin_microbatch()
        fields = fields_of(stack, call)
        self.has_labels = "labels" in fields
        recorder.has_token_losses |= stack.takes_shifted_labels  # on every stage of a pipeline
        self.rows = taps.tokens.rows = self._rows(stack, fields, call)
        if len(self.rows) == 2:
            recorder.tokens = token_map(self, stack, fields, call) if self.merged else None
            self.info.setdefault("padded_length", recorder.tokens.whole[1] if recorder.tokens else self.rows[1])
        if fields:
            return record_batch(recorder, fields, call, self.options.batches if self.merged else "")
        return call

    def _rows(self, stack: Stack, fields: dict[str, Any], call: Call) -> tuple[int, ...]:
        rows = tuple(next(iter(fields.values())).shape) if fields else stack.rows(call)
        recorder, stages = self.recorder, stack.stages
        if stages and not recorder.writer.virtual_stage:
            stages.tell("rows", recorder.step, recorder.micro, rows)
        elif stages and not rows:
            rows = tuple(stages.heard("rows", recorder.step, recorder.micro) or ())
        return rows

    def _return_here_in_backward(self, taps: Taps, result: Any) -> None:
        """Schedules interleave the passes of several microbatches, and a recomputation has to find its own."""
        micro, rows, adapter = self.recorder.micro, self.rows, self.stack.adapter
        tokens = self.recorder.tokens

        def arrive(_: Any) -> None:
            self.recorder.micro, self.rows, taps.tokens.rows = micro, rows, rows
            self.recorder.tokens = tokens

        parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else [result]
        for part in parts:
            if isinstance(part, adapter.tensor_type) and adapter.needs_gradient(part):
                part.register_hook(arrive)

    def call_number(self, kind: str, native: str) -> int:
        """0 for a module's first call in a microbatch, then 1 and so on. A recomputation counts afresh."""
        if self.recorder.paused:
            return 0
        if self.recorder.recomputing:
            self.info["recomputed"] = True
        key, counts = (kind, native), self._repeats if self.recorder.recomputing else self._calls
        counts[key] += 1
        return (counts[key] - 1) % max(self._calls[key], 1)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        outer, self.recorder.in_backward = self.recorder.in_backward, True
        try:
            yield
        finally:
            self.recorder.in_backward = outer

    @contextlib.contextmanager
    def stepping(self, optimizer: Any) -> Iterator[None]:
        """Around an optimizer's step."""
        recorder, stack = self.recorder, self.stack
        if not self._forwards:
            raise AlignError(
                f"an optimizer stepped after step {recorder.step - 1} without a forward pass in training mode; "
                "a loop that steps several optimizers cannot be followed"
            )
        recorder.micro, recorder.writer.virtual_stage = None, stack.stage
        self.objective.record_step(max(self._forwards.values()) * (stack.data_size if self.merged else 1))
        if shards := stack.find_shards(optimizer):
            self.info["optimizer_shards"] = shards
        self.update.before_clipping()
        settings, self.in_step = stack.optimizer_settings(optimizer), True
        rate = float(settings.pop("lr"))
        if recorder.step == self.options.first_step:
            self._describe(optimizer, settings)
        self.resume.before_update(optimizer)
        try:
            with self.update.at_rate(optimizer, rate):
                yield
        finally:
            self.in_step = False
        self.update.finish(optimizer)
        self.resume.after_update(optimizer)
        if recorder.tracer:
            recorder.tracer.end_step()
        self.done = recorder.step == self.options.last_step
        recorder.step, recorder.paused, self.update = recorder.step + 1, True, Update(self)
        self._forwards.clear()
        recorder.scales.clear()

    def _describe(self, optimizer: Any, settings: dict[str, Any]) -> None:
        limit = {} if self.update.clip_limit is None else {"clip_grad": self.update.clip_limit}
        self._classes[OPTIMIZER] = definition_of(optimizer, "step")
        self.settings["optimizer"] = settings | limit
        if taken := self.stack.steps_taken(optimizer) if self.options.first_step == 1 else 0:
            self.info["resumed_after"] = taken
        if (reference := self.recorder.reference) and reference.dump.info.get("resumed_after", taken) != taken:
            raise AlignError(f"{self.options.isolate}: began at another step than this run, so it cannot isolate it")
        own = {id(local(self.stack.master(each.tensor, optimizer))) for each in self.parameters}
        own |= {id(each.tensor) for each in self.parameters} | set(map(id, self.stack.statistics().values()))
        if others := sum(id(tensor) not in own for tensor in self.stack.optimized(optimizer)):
            self.note(f"the optimizer also updates {others} tensors outside the model, which were left out")

    def finish(self, into: Path | None = None) -> None:
        options, recorder = self.options, self.recorder
        try:
            self._check_complete(recorder.step - 1)
        except AlignError:
            self.abandon()
            raise
        self.done = recorder.paused = True
        self.resume.finish()
        if changed := [name for buffers in self._buffers for name in buffers.changed()]:
            self.note(note_about(changed))
        if options.pad_multiple and "accuracy.padding" not in patches.applied():
            self.note("the padding multiple was not applied: only ms-swift's padding is patched")
        info = {
            "side": options.side or self.stack.framework,
            "model": type(self.stack.model).__name__,
            "isolated": recorder.reference is not None,
            **({"reweighed": True} if self.objective.reweighed else {}),
            **({} if recorder.adapter.all_input_gradients else {"input_grads": "unshared"}),
            **self.info,
            **process_facts(),
            "patches": patches.applied(),
            "notes": list(self._notes),
        }
        settings = {recorder.prefix + recorder.name(name): each for name, each in self.settings.items()}
        write_classes(Path(options.out), recorder.writer.rank, self._classes)
        if recorder.tracer:
            recorder.tracer.write(Path(options.out), recorder.writer.rank)
        recorder.writer.finish(info, settings, parameters=self._parameter_table(), into=into)

    def _parameter_table(self) -> dict[str, dict[str, str]]:
        trained = {id(each) for each in self.update.trained()}
        return {
            self.recorder.prefix + site.name: {
                "role": "buffer" if each.is_buffer else "trained" if id(each) in trained else "frozen",
                "paired": each.paired,
                **({"oriented": "yes"} if each.oriented else {}),
            }
            for each in self.parameters
            for site in each.sites
            if site.name not in self.recorder.elsewhere
        }

    def abandon(self) -> None:
        self.done = self.recorder.paused = True
        self.recorder.writer.abandon()

    def _check_complete(self, steps: int) -> None:
        options, reference = self.options, self.recorder.reference
        if not steps:
            raise AlignError(f"no optimizer stepped after {type(self.stack.model).__name__} ran in training mode")
        if self._forwards:
            raise AlignError(f"step {steps + 1} began and was never finished; make step {steps} the last to record")
        if (wanted := max(options.last_step or 0, *options.steps or (0,))) > steps:
            raise AlignError(f"step {wanted} was asked for, but training ended after step {steps}")
        if reference and not reference.used and options.steps != ():
            raise AlignError(
                f"{options.isolate}: has no tensor of this run's names and shapes, so nothing was isolated"
            )
