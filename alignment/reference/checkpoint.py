"""Loading a Hugging Face checkpoint, one tensor at a time, with proof that nothing was left out."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle

from alignment.capture.isolation import Reference
from alignment.capture.paddle_adapter import PaddleAdapter
from alignment.drivers.paddle.names import Names
from alignment.dump.checkpoint import open_checkpoint
from alignment.dump.model import Dump
from alignment.errors import AlignError


def load_weights(model: paddle.nn.Layer, names: Names, folder: Path) -> None:
    adapter = PaddleAdapter()
    for parameter, _, values in _stored_weights(model, names, folder):
        adapter.assign(parameter, adapter.restore(values, parameter))


def verify_weights(model: paddle.nn.Layer, names: Names, folder: Path) -> None:
    """For a model that a library has loaded: its loader leaves what it cannot find as it was initialised."""
    for parameter, native, values in _stored_weights(model, names, folder):
        if not np.array_equal(parameter.numpy(), values):
            raise AlignError(f"{folder}: after loading, {native} differs from the checkpoint")


def _stored_weights(
    model: paddle.nn.Layer, names: Names, folder: Path
) -> Iterator[tuple[paddle.Tensor, str, np.ndarray]]:
    """Each parameter and buffer, its name, and the checkpoint's values in its layout."""
    stored = open_checkpoint(folder)
    expected = names.architecture.tensors()
    for name in stored:
        if name not in expected and not names.architecture.why_skipped(name):
            raise AlignError(f"{folder}: the model has no place for {name}")
    # Finding a rank's share of a logical tensor is what isolation does too.
    source = Reference(Dump(folder, {tensor.key: tensor for tensor in stored.values()}))
    for parameter, sites in names.parameters(model):
        values = np.full(parameter.shape, np.nan, np.float64 if parameter.dtype == paddle.float64 else np.float32)
        for site in sites:
            if site.name not in stored:
                raise AlignError(f"{folder}: {site.name} is missing")
            if not source.overwrite(values, stored[site.name].key, site.layout):
                raise AlignError(f"{folder}: {site.name}, {list(stored[site.name].shape)}, does not fit {site.native}")
        if np.isnan(values).any():
            raise AlignError(f"{folder}: {sites[0].native} holds NaN, or was not filled completely")
        yield parameter, sites[0].native, values
