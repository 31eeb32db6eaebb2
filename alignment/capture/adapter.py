"""All that capturing needs from a framework. `torch_adapter` and `paddle_adapter` each implement it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from alignment.capture.device_digest import Digest
from alignment.dump.sketch.arrays import Arrays

Transform = Callable[[Any], Any]


class Adapter(Protocol):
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

    def intercept(self, tensor: Any, forward: Transform, backward: Transform) -> Any:
        """`forward(tensor)`, whose gradient goes through `backward` on its way to `tensor`.

        When both return their argument, no bit of any result changes, the order of gradient sums included.
        """

    def hook(self, module: Any, before: Transform | None, after: Transform | None) -> None:
        """Pass the module's main input through `before`, and its main output through `after`.

        The two run outside the hooks that the module already has, so those count as the module's own code.
        """
