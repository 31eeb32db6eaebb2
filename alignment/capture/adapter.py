"""All that capturing needs from a framework's tensors and modules. `frameworks` implements it for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from alignment.capture.device_digest import Digest
from alignment.dump.sketch.arrays import Arrays

Transform = Callable[[Any], Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]  # a module's arguments


class Adapter(Protocol):
    tensor_type: type[Any]
    all_input_gradients: bool

    def dtype(self, tensor: Any) -> str: ...

    def strides(self, tensor: Any) -> tuple[int, ...]: ...

    def widen(self, value: Any) -> Any:
        """A float32 tensor as float64, and anything else as it is."""

    def needs_gradient(self, tensor: Any) -> bool: ...

    def export(self, tensor: Any) -> tuple[np.ndarray, str]:
        """The tensor's stored elements (bit patterns for bf16 and fp8) and its dtype's name. May share memory."""

    def digest(self, tensor: Any, select: Transform) -> Digest | None:
        """The digest of `select(tensor)`, computed on its accelerator; None where it is better done on the host."""

    def arrays(self, tensor: Any | None) -> Arrays:
        """How to sketch on the tensor's device; with None, how to sketch numpy arrays."""

    def restore(self, values: np.ndarray, like: Any) -> Any:
        """A new tensor that holds `values`, with the dtype and device of `like` and no history."""

    def assign(self, target: Any, source: Any) -> None:
        """Overwrite `target` in place, unseen by autograd."""

    def intercept(self, tensor: Any, forward: Transform, backward: Transform, *, shared: bool = False) -> Any:
        """`forward(tensor)`, whose gradient goes through `backward` on its way to `tensor`.

        `shared` says that it is a module's input, which other code may use too. `leave` then has to follow.
        """

    def leave(self, entered: Any, output: Any, *others: Any) -> None:
        """The module that was given the intercepted tensor `entered` has returned `output`, and `others` beside it."""

    def idle(self, tensor: Any) -> Any:
        """What a tap passes on while it records nothing."""

    def before_backward(self, roots: Iterable[Any]) -> None: ...

    def in_backward(self) -> bool:
        """Whether autograd's engine is running, where the framework tells. A schedule may start it directly."""

    def hook(self, module: Any, before: Callable[[Call], Call] | None, after: Transform | None) -> None:
        """Pass the module's arguments through `before`, and its result through `after`.

        The two run outside the hooks that the module already has, so those count as the module's own code.
        """

    def modules(self, model: Any) -> dict[str, Any]: ...

    def follow_top_k(self, listener: Callable[[Any, Any], Any]) -> None:
        """From now on, call `listener(scores, indices)` for each top-k on the last axis.

        It may return other indices.
        """

    def lift_model(self, model: Any) -> list[str]:
        """Make a built model float64. Returns each constant that keeps its float32 rounding, on every call."""
