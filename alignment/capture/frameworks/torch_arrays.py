"""Sketching with torch, on any of its devices."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from alignment.dump.sketch.arrays import ACCELERATOR_BLOCK, Arrays


class TorchArrays(Arrays):
    module = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.block_elements = 1 << 20 if device.type == "cpu" else ACCELERATOR_BLOCK

    def put(self, array: Any) -> torch.Tensor:
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(array if array.flags.writeable else array.copy())
        return array.detach().to(self._device)

    def get(self, array: torch.Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def cast(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.to(getattr(torch, dtype))

    def above(self, array: torch.Tensor, threshold: float) -> torch.Tensor:
        return torch.nn.functional.hardshrink(array, threshold)

    def nonzero_values(self, array: torch.Tensor) -> np.ndarray:
        if not array.is_cpu:
            return super().nonzero_values(array)
        values = array.numpy()  # numpy is several times as quick at this
        return values[values != 0]

    def squares(self, matrix: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(matrix, dim=1).double().square().sum()

    def has_true_float32(self) -> bool:
        try:
            return self._device.type == "cpu" and torch.get_float32_matmul_precision() == "highest"
        except RuntimeError:  # the trainer has set the precision of one backend
            return False

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self._device.type, enabled=False)
