"""Summary statistics of one tensor, computed a slab at a time."""

from __future__ import annotations

import math

import numpy as np

from alignment.dump.model import Tensor, slabs

_SLAB_ELEMENTS = 1 << 20


def statistics_of(tensor: Tensor) -> dict[str, float | int | None]:
    """Counts, and figures over the finite elements, which are None where there are none."""
    counts = {"zeros": 0, "nan": 0, "inf": 0}
    low, high, count, mean, spread = math.inf, -math.inf, 0, 0.0, 0.0  # spread: the norm of the deviations
    for slab in slabs(tensor.shape, _SLAB_ELEMENTS):
        values = tensor.read(slab).reshape(-1)
        for label, mask in (("zeros", values == 0), ("nan", np.isnan(values)), ("inf", np.isinf(values))):
            counts[label] += int(np.count_nonzero(mask))
        values = values[np.isfinite(values)]
        if not values.size:
            continue
        low, high = min(low, values.min().item()), max(high, values.max().item())
        scale = float(max(abs(low), abs(high))) or 1.0  # so that squares neither overflow nor vanish
        scaled, share = values.astype(np.float64) / scale, values.size / (count + values.size)
        shift = float(scaled.mean()) * scale - mean
        spread = math.hypot(spread, float(scaled.std()) * scale * values.size**0.5, shift * (count * share) ** 0.5)
        mean, count = mean + shift * share, count + values.size
    if not count:
        return dict.fromkeys(("min", "max", "mean", "std", "norm")) | counts
    norm = math.hypot(spread, mean * count**0.5)
    return {"min": low, "max": high, "mean": mean, "std": spread / count**0.5, "norm": norm, **counts}
