"""What a file does not say about itself."""

from __future__ import annotations

from dataclasses import dataclass

MAIN = "main"


@dataclass(frozen=True)
class ReadOptions:
    microbatches: int = 1  # that each rank of an anchor log runs in a step
    order_a: tuple[str, ...] = (MAIN,)  # the losses that a microbatch prints in the first, or only, anchor log
    order_b: tuple[str, ...] = (MAIN,)
    steps: int | None = None  # steps 1 to this must all be there
    verify: bool = False
    allow_pickle: bool = False
