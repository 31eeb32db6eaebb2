"""What sketching needs from an array library, beyond the operators that numpy, torch and Paddle share."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

ACCELERATOR_BLOCK = 1 << 24


class Arrays:
    """numpy's way. Each framework's adapter has a subclass, which computes where the tensor is."""

    module: Any = np
    block_elements = 1 << 18  # at a time: what a CPU's cache holds, or what keeps an accelerator busy

    def put(self, array: Any) -> Any:
        """A numpy array, or a tensor that is there already, on the device."""
        return array

    def get(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype, copy=False)

    def above(self, array: Any, threshold: float) -> Any:
        """`array`, with zeros in place of the magnitudes that do not exceed `threshold`."""
        # As an array, since Paddle may round a plain number to float32.
        edge = self.cast(self.put(np.array([threshold])), str(array.dtype).rpartition(".")[2])
        return self.module.where(abs(array) > edge, array, self.module.zeros_like(array))

    def nonzero_values(self, array: Any) -> np.ndarray:
        return self.get(array[array != 0])

    def squares(self, matrix: Any) -> Any:
        """The sum of squares, in float64. Only the sums within rows may be in the matrix's own dtype."""
        return self.cast((matrix * matrix).sum(1), "float64").sum()

    def has_true_float32(self) -> bool:
        """Whether a float32 matrix product keeps all its bits, which TF32 does not. If not, float64 is used."""
        return True

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, overflow is silent and no operation is cast to a narrower dtype."""
        return np.errstate(all="ignore")


NUMPY = Arrays()
