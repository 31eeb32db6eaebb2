"""An optimizer's step: the gradients, how they were clipped, the learning rate and the new weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from alignment.capture.parameters import Parameter
from alignment.capture.slices import Slice, local

if TYPE_CHECKING:
    from alignment.capture.session import Session

_PROBED = 1 << 14  # elements of one gradient, which are read before and after clipping


class Update:
    """One step's. Its numbers are those that the trainer computed or applied, and are recorded when it has ended."""

    def __init__(self, session: Session) -> None:
        self._session, self._recorder, self._stack = session, session.recorder, session.stack
        self._numbers: dict[str, tuple[float, str]] = {}
        self._probe: tuple[Any, np.ndarray] | None = None
        self._has_gradients = self._started = False
        self._correction = 1.0  # the reference's clip factor over this side's own
        self.clip_limit: float | None = None

    def trained(self) -> Iterator[Parameter]:
        needs_gradient = self._recorder.adapter.needs_gradient
        return (each for each in self._session.parameters if not each.is_buffer and needs_gradient(each.tensor))

    def before_clipping(self) -> None:
        if self._has_gradients:
            return
        self._has_gradients = True
        gradients = ((self._stack.gradient(each.tensor), each) for each in self.trained())
        self._recorder.parameters("grad", ((grad, each.sites) for grad, each in gradients if grad is not None))
        for each in reversed(list(self.trained())):
            grad = local(self._stack.gradient(each.tensor))
            if grad is not None and (sample := self._sample(grad)).any() and np.isfinite(sample).all():
                self._probe = each.tensor, sample
                break

    def _sample(self, grad: Any) -> np.ndarray:
        return self._recorder.values(grad.detach().reshape([-1])[:_PROBED]).astype(np.longdouble)

    def norm(self, value: float, dtype: str) -> None:
        self._numbers.setdefault("grad_norm", (value, dtype))

    def factor(self, value: float, dtype: str) -> float:
        """Returns the clip factor to apply."""
        self._numbers.setdefault("clip_factor", (value, dtype))
        return self._recorder.pinned("optimizer", "optimizer.clip_factor", value, dtype)

    def rate(self, value: float) -> float:
        """Returns the learning rate to apply."""
        self._numbers["lr"] = value, "float64"
        return self._recorder.pinned("optimizer", "optimizer.lr", value, "float64")

    def clipped(self, gradients: Iterable[tuple[Any, Any]]) -> None:
        """Each parameter with the gradient that the optimizer is about to use. The factor is read off those."""
        adapter = self._recorder.adapter
        pairs = [(tensor, grad) for tensor, held in gradients if (grad := local(held)) is not None]
        for tensor, grad in pairs:
            if self._probe and tensor is self._probe[0]:
                before, self._probe = self._probe[1], None
                own = float((self._sample(grad) * before).sum() / (before * before).sum())
                self._correction = self.factor(own, adapter.dtype(grad)) / own if own else 1.0
        for _, grad in pairs if self._correction != 1 else ():
            adapter.assign(grad, grad * self._correction)

    def kernel_starts(self) -> None:
        """For a trainer that clips in place, if at all. Several kernels may follow, and all clipping is done by now."""
        if not self._started:
            self._started = True
            self.clipped((each.tensor, self._stack.applied_gradient(each.tensor)) for each in self.trained())

    @contextlib.contextmanager
    def at_rate(self, optimizer: Any, own: float) -> Iterator[None]:
        rate = self.rate(own)
        with contextlib.nullcontext() if rate == own else self._stack.learning_rate(optimizer, rate):
            yield

    def finish(self, optimizer: Any) -> None:
        recorder = self._recorder
        for name in ("grad_norm", "clip_factor", "lr"):
            if name in self._numbers:
                recorder.scalar("optimizer", f"optimizer.{name}", *self._numbers[name])
        for each in self._session.parameters if recorder.active else ():
            updated = self._stack.updated(each.tensor, optimizer)
            recorder.parameters("updated", [(updated, each.sites)])
            if recorder.reference and updated is not each.tensor:
                self._follow(each, updated)

    def _follow(self, each: Parameter, master: Any) -> None:
        """Isolation has overwritten a master weight, and the model's own copy has to follow."""
        recorder, adapter = self._recorder, self._recorder.adapter
        if isinstance(master, Slice):  # the reference has the other ranks' slices too
            recorder.parameters("updated", [(self._stack.weight(each.tensor), each.sites)], record=False)
        else:
            adapter.assign(each.tensor, adapter.restore(recorder.values(master), each.tensor))
