"""What a step backpropagates: each token's loss, each further term, and each microbatch's share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from alignment.capture.recorder import AS_IT_IS, View
from alignment.dump.dtypes import encode, is_float, roundoff
from alignment.pairing.sites import Layout, Site
from alignment.spec.model import AUX_LOSS

if TYPE_CHECKING:
    from alignment.capture.session import Session

Compute = Callable[[Any, str], Any]
_DTYPES = ("", "float64", "float32", "bfloat16", "float16")  # a number stands for each, so that ranks can share it


@dataclass
class Microbatch:
    """Each field is seen by one rank, or adds up over ranks."""

    total: float = 0.0  # of the counted tokens' losses
    labels: float = 0.0
    dtype: float = 0.0
    scale: float = 0.0  # the gradient of a counted token's loss
    root: float = 0.0  # what `backward` was called on, times the gradient that it started from
    roots: float = 0.0
    attached: float = 0.0  # terms that enter the graph elsewhere, each times its own gradient
    reported: float = 0.0  # the trainer's own sum of the token losses
    reports: float = 0.0
    auxiliary: float = 0.0  # the routers' auxiliary losses, without their weight


class Objective:
    def __init__(self, session: Session) -> None:
        self._session, self._recorder, self._stack = session, session.recorder, session.stack
        self._micros: dict[int, Microbatch] = {}
        self._root_dtype, self._in_cross_entropy = "", False
        self.reweighed = False  # whether a microbatch has been given the reference's share
        self._factors = {(step, micro): factor for step, micro, factor in session.options.reweigh}

    def _current(self, *, on_every_rank: bool = False) -> Microbatch:
        """Tensor-parallel ranks see the same losses, so only the first one's count."""
        if self._session.merged and self._stack.tensor_rank and not on_every_rank:
            return Microbatch()
        return self._micros.setdefault(self._recorder.micro or 0, Microbatch())

    def _of_context_ranks(self, *numbers: float) -> np.ndarray:
        return self._stack.of_context_ranks(*numbers) if self._session.merged else np.array([numbers])

    def cross_entropy(
        self, compute: Compute, labels: Any, ignored: int, reduction: str, *, masked_later: bool = False
    ) -> Any:
        """Follow a call of a cross-entropy. `compute(labels, reduction)` makes it. The first one counts.

        With `masked_later` it may give an ignored token some loss, which its caller drops.
        """
        if self._in_cross_entropy:  # a library's own function may use the framework's
            return compute(labels, reduction)
        self._in_cross_entropy = True
        try:
            return self._cross_entropy(compute, labels, ignored, reduction, masked_later)
        finally:
            self._in_cross_entropy = False

    def _cross_entropy(self, compute: Compute, labels: Any, ignored: int, reduction: str, masked_later: bool) -> Any:
        recorder, call = self._recorder, self._session.call_number("loss", "cross_entropy")
        layout = self.by_row(labels)
        site = Site("loss.per_token" + f"#{call + 1}" * bool(call), "cross_entropy", layout, owner="loss")
        if call:
            self._session.note("cross-entropy was called more than once a microbatch; `loss` is that of the first call")
        else:
            labels = self.record_labels(labels)
        result, counted = compute(labels, reduction), recorder.values(labels) != ignored
        if reduction != "none":
            per_token = compute(labels, "none")
            recorder.observe("output", per_token, site)
            if not call:  # the library has reduced the loss itself, so the gradient that each token gets is the mask
                mask = View(lambda values: counted.reshape(values.shape).astype(values.dtype))
                recorder.observe("output_grad", per_token, site, view=mask)
                self.main(per_token, counted, result, int(counted.sum()) if reduction == "mean" else 1)
            return result
        # The scale has to be measured before the tap's gradient is shown. Where the tap is no node but a hook on the
        # same tensor, that takes the earlier hook.
        is_node = recorder.adapter.all_input_gradients
        if not (call or is_node):
            self.main(result, counted, result)
        masked = View(lambda values: values * counted.reshape(values.shape))  # whether or not the trainer masks again
        result = recorder.tap("output", result, site, view=masked if masked_later else None, gradient_view=masked)
        if is_node and not call:
            result = result.clone() if self._factors else result  # Paddle ignores what a hook on a tap's node returns
            self.main(result, counted, result)
        return result

    def record_labels(self, labels: Any) -> Any:
        if self._session.has_labels:
            return labels
        site = Site("labels", "labels", self.by_row(labels))
        return self._recorder.observe("batch", labels, site, view=AS_IT_IS)

    def by_row(self, labels: Any) -> Layout:
        """Losses often come flat, or with a last axis of 1."""
        rows = self._session.rows or tuple(labels.shape[:2])
        if len(rows) != 2 or math.prod(rows) != math.prod(labels.shape):
            return Layout()
        return Layout(lambda array: array.reshape(rows), sequence_axes=(1,))

    def main(self, per_token: Any, counted: np.ndarray, onward: Any, divisor: int = 1) -> None:
        """Count a microbatch's main loss. The trainer goes on with `onward`: the same, or their sum over `divisor`."""
        recorder, micro, seen = self._recorder, self._recorder.micro, self._current()
        recorder.has_token_losses = True
        is_first = not (self._session.merged and self._stack.context.rank)  # among those that share the rows
        if not recorder.recomputing:
            seen.total += float(recorder.values(per_token).reshape(-1)[counted.reshape(-1)].sum(dtype=np.float64))
            seen.labels += int(counted.sum())
            seen.dtype = _DTYPES.index(recorder.adapter.dtype(per_token)) * is_first
        factor, sums = self._factors.get((recorder.step, micro or 0), 1.0), self._stack.backpropagates_sums

        def measure(grad: Any) -> Any:
            own = float(np.abs(recorder.values(grad)).max(initial=0)) / max(divisor, 1)
            scale = float(self._of_context_ranks(own).max())  # a rank may have no token that counts
            seen.scale = scale * is_first
            if (sums and scale != 1) or not 0 < scale < math.inf:
                self.reweighed |= bool(self._factors) and math.isclose(factor, 1)
                return None
            # Earlier stages never see the loss. Unless they can be told its scale, no stage rescales.
            is_pipeline = self._stack.stage or self._stack.stage_count > 1
            if is_pipeline and not self._stack.tell_earlier_stages(recorder.step, micro, scale * factor):
                if scale != 1:
                    self._session.note("activation gradients keep the trainer's own scale, because it uses a pipeline")
                return None
            recorder.scales[micro] = scale * factor
            self.reweighed |= bool(self._factors)
            return None if factor == 1 else grad * factor

        if recorder.adapter.needs_gradient(onward):
            onward.register_hook(measure)

    def report(self, total: Any) -> None:
        """The sum of the microbatch's token losses, as the trainer will log it."""
        seen = self._current()
        seen.reported, seen.reports = float(self._recorder.values(total).item()), 1

    def term(self, name: str, value: Any, *, mean_of: float | None = None) -> None:
        """A further loss of this microbatch, as the library reports it.

        Under context parallel it is this rank's part of a sum, or its `mean_of` that many tokens.
        """
        number, dtype = float(self._recorder.values(value).item()), self._recorder.adapter.dtype(value)
        parts, counts = self._of_context_ranks(number, mean_of or 0).T
        if len(parts) > 1:
            number = float(parts.sum() if mean_of is None else parts @ counts / max(counts.sum(), 1))
        self._recorder.scalar("loss", name, number, dtype, micro=self._recorder.micro)

    def auxiliary(self, value: Any, *, on_every_rank: bool = False) -> None:
        """One router's auxiliary loss, or this rank's part of it. The sum over routers and ranks is recorded."""
        self._current(on_every_rank=on_every_rank).auxiliary += float(self._recorder.values(value).item())

    def terms_of(self, result: Any) -> None:
        """The further losses among a model's results, such as `aux_loss`."""
        adapter = self._recorder.adapter
        for name, value in result.items() if isinstance(result, Mapping) else ():
            is_number = isinstance(value, adapter.tensor_type) and math.prod(value.shape) == 1
            if str(name).endswith("_loss") and is_number and is_float(adapter.dtype(value)):
                self.term(name, value)

    def backpropagated(self, tensor: Any, gradient: Any = None) -> None:
        is_passed_back = gradient is not None and self._stack.stage_count > 1  # the last stage has counted it
        if math.prod(tensor.shape) == 1 and not is_passed_back:
            seen, values = self._current(), self._recorder.values
            seen.root += float(values(tensor).item()) * (1.0 if gradient is None else float(values(gradient).item()))
            seen.roots, self._root_dtype = 1, self._recorder.adapter.dtype(tensor)

    def will_backpropagate(self, tensor: Any, *, is_root: bool, on_every_rank: bool = False) -> None:
        """For a term that `backward` is never called on, or only after its memory is freed."""
        recorder, seen = self._recorder, self._current(on_every_rank=on_every_rank)
        if not recorder.adapter.needs_gradient(tensor):
            return
        values = recorder.values(tensor).astype(np.float64)

        def weigh(grad: Any) -> None:
            part = float((values * recorder.values(grad)).sum())
            if is_root:
                seen.root, seen.roots = seen.root + part, 1
            else:
                seen.attached += part

        tensor.register_hook(weigh)

    def record_step(self, microbatches: int) -> None:
        """Every rank of a merged run has to call this, with the step's number of microbatches over all ranks."""
        table = np.zeros((microbatches, len(fields(Microbatch))))
        for number, seen in self._micros.items():
            table[number] = astuple(seen)
        self._micros = {}
        if self._session.merged and self._stack.world_size > 1:
            table = self._stack.sum_over_ranks(table)
        micros = [Microbatch(*row) for row in table.tolist()]
        if dtype := _DTYPES[int(max(each.dtype for each in micros))]:
            self._record_microbatches(micros, dtype)
            self._recorder.scalar("loss", "loss", _mean_loss(micros, dtype), dtype)
        elif self._root_dtype:
            self._recorder.scalar("loss", "loss", sum(each.root for each in micros), self._root_dtype)

    def _record_microbatches(self, micros: list[Microbatch], dtype: str) -> None:
        weights = [each.scale * each.labels for each in micros]
        for number, (seen, weight) in enumerate(zip(micros, weights, strict=True)):
            if seen.auxiliary:
                self._recorder.scalar("loss", AUX_LOSS, seen.auxiliary, dtype, micro=number)
            if weight and seen.roots:
                self._recorder.scalar("loss", "objective", (seen.root + seen.attached) / weight, dtype, micro=number)
            if sum(weights):
                self._recorder.scalar("output_grad", "loss", weight / sum(weights), dtype, micro=number)


def _mean_loss(micros: list[Microbatch], dtype: str) -> float:
    """The mean over the step's labels. Where the trainer has summed the tokens itself, its sums are used."""
    labels = max(sum(each.labels for each in micros), 1)
    sums = [_own_sum(each, dtype) for each in micros]
    if None in sums or dtype not in ("float32", "float64"):
        return sum(each.total for each in micros) / labels
    return float(encode(np.array(sums), dtype).sum() / encode(np.array(labels), dtype))


def _own_sum(seen: Microbatch, dtype: str) -> float | None:
    if seen.reports:
        return seen.reported
    is_sum = seen.scale == 1 and math.isclose(seen.root, seen.total, rel_tol=64 * roundoff(dtype))
    return seen.root if is_sum else None
