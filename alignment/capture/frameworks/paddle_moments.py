"""Where Paddle's Adam keeps its moments. Loaded ones wait under their names until the first step takes them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from alignment.capture.slices import like, local

_MOMENTS = ("moment1", "moment2")
_WAITING = re.compile(r"(.+?)(?:_fp32_master_\d+)?_(moment[12])_\d+")


def moments_of(inner: Any, tensors: Sequence[Any], masters: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Adam starts from zeros where it has none."""
    waiting = {
        found.groups(): values
        for name, values in inner._accumulators_holder.items()
        if (found := _WAITING.fullmatch(name))
    }

    def moment(kind: str, name: str, master: Any) -> Any:
        if (own := local(master)) is None:
            return master
        taken = inner._accumulators.get(kind, {})
        found = taken.get(own.name, taken.get(name, waiting.get((name, kind))))
        if found is None:
            return like(master, paddle.zeros_like(own))
        return like(master, found if isinstance(found, paddle.Tensor) else paddle.to_tensor(found))

    for tensor, master in zip(tensors, masters, strict=True):
        first, second = (moment(kind, tensor.name, master) for kind in _MOMENTS)
        yield first, second
