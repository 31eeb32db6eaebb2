"""Sketching with Paddle, on an accelerator."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from alignment.dump.sketch.arrays import ACCELERATOR_BLOCK, Arrays


class PaddleArrays(Arrays):
    """Always in float64, which neither TF32 nor automatic mixed precision touches."""

    module, block_elements = paddle, ACCELERATOR_BLOCK

    def __init__(self, place: Any) -> None:
        self._place = place

    def put(self, array: Any) -> paddle.Tensor:
        return paddle.to_tensor(array, place=self._place) if isinstance(array, np.ndarray) else array.detach()

    def get(self, array: paddle.Tensor) -> np.ndarray:
        return array.numpy()

    def cast(self, array: paddle.Tensor, dtype: str) -> paddle.Tensor:
        return array.astype(dtype)

    def has_true_float32(self) -> bool:
        return False
