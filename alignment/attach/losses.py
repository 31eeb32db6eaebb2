"""A step's loss, worked out from what the trainer computes: no two of them log it alike."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from alignment.dump.dtypes import decode
from alignment.pairing.sites import Layout, Site

if TYPE_CHECKING:
    from alignment.attach.session import Session

_PER_TOKEN = "loss.per_token"


class Losses:
    def __init__(self, session: Session) -> None:
        self._session, self._recorder, self._adapter = session, session.recorder, session.adapter
        self._total, self._labels, self._backpropagated = 0.0, 0, 0.0
        self._token_dtype = self._scalar_dtype = ""

    def cross_entropy(self, result: Any, per_token: Any, labels: Any, ignored: int, reduction: str) -> Any:
        """Follow a call of the framework's cross-entropy. A microbatch's first call is its main loss."""
        suffix = self._session.call_suffix("loss", _PER_TOKEN)
        site = Site(_PER_TOKEN + suffix, "cross_entropy", self._by_row(labels))
        if suffix:
            self._session.note("cross-entropy was called more than once a microbatch; `loss` is that of the first call")
        if reduction == "none":
            result = self._recorder.tap("output", result, site)
            if self._recorder.wants("output_grad", site.name):
                # An ignored token's loss is 0 and passes no gradient on, whether or not the trainer masks it again.
                result = result * self._mask(labels, ignored, result)
            return result if suffix else self.main(result, labels, ignored)
        self._recorder.observe("output", per_token, site)
        if suffix:
            return result
        if self._recorder.wants("output_grad", site.name):
            # The library has reduced the loss itself, so the gradient that each token gets is the mask.
            self._recorder.observe("output_grad", self._mask(labels, ignored, per_token), site)
        return self.main(per_token, labels, ignored, result, reduction)

    def main(self, per_token: Any, labels: Any, ignored: int, reduced: Any = None, reduction: str = "none") -> Any:
        """Count a microbatch's main loss. Returns `reduced`, or else `per_token`, to carry on with."""
        counted = self._values(labels).reshape(-1) != ignored
        if not self._recorder.recomputing:
            site = Site("labels", "labels", self._by_row(labels))
            self._recorder.observe("batch", self._session.subject.as_int64(labels), site)
            raw, self._token_dtype = self._adapter.export(per_token)
            self._total += float(decode(raw, self._token_dtype).reshape(-1)[counted].sum(dtype=np.float64))
            self._labels += int(counted.sum())
        result = per_token if reduced is None else reduced
        return self._measure_scale(result, max(int(counted.sum()), 1) if reduction == "mean" else 1)

    def backpropagated(self, tensor: Any) -> None:
        if not self._token_dtype and math.prod(tensor.shape) == 1:
            raw, self._scalar_dtype = self._adapter.export(tensor)
            self._backpropagated += float(decode(raw, self._scalar_dtype).item())

    def record_step(self) -> None:
        if self._token_dtype:
            total, labels = self._total, float(self._labels)
            if self._session.merged:
                total, labels = self._session.subject.sum_over_data_ranks([total, labels])
            self._recorder.scalar("loss", "loss", total / max(labels, 1), self._token_dtype)
        elif self._scalar_dtype:
            self._recorder.scalar("loss", "loss", self._backpropagated, self._scalar_dtype)
        self._total, self._labels, self._backpropagated = 0.0, 0, 0.0
        self._token_dtype = self._scalar_dtype = ""

    def _values(self, tensor: Any) -> np.ndarray:
        return decode(*self._adapter.export(tensor))

    def _mask(self, labels: Any, ignored: int, like: Any) -> Any:
        return self._adapter.restore((self._values(labels) != ignored).reshape(like.shape), like)

    def _by_row(self, labels: Any) -> Layout:
        """Losses often come flat, or with a last axis of 1."""
        rows = self._session.rows or tuple(labels.shape[:2])
        if len(rows) != 2 or math.prod(rows) != math.prod(labels.shape):
            return Layout()
        return Layout(lambda array: array.reshape(rows), sequence_axes=(1,))

    def _measure_scale(self, loss: Any, divisor: int) -> Any:
        """Earlier pipeline stages never see the loss, so in a pipeline no stage rescales."""
        if not self._recorder.active:
            return loss
        micro, session = self._recorder.micro, self._session

        def measure(grad: Any) -> Any:
            scale = float(np.abs(self._values(grad)).max(initial=0)) / divisor
            if session.subject.stage and scale not in (0, 1):
                session.note("activation gradients keep the trainer's own scale, which earlier stages cannot see")
            elif 0 < scale < math.inf:
                self._adapter.scales[micro] = scale
            return grad

        return self._adapter.plain.intercept(loss, lambda value: value, measure)
