"""What the stages of a pipeline tell each other, through the framework's rendezvous store.

Only the first stage is sure to see a microbatch's rows, and only the last sees how the trainer scales its loss.
Each is told before the stage sends a tensor on, so a stage that has received that tensor never has to wait.
"""

from __future__ import annotations

import json
from typing import Any


class Stages:
    def __init__(self, store: Any, last_rank: int) -> None:
        """`last_rank` tells this pipeline from the run's others."""
        self._store, self._prefix = store, f"align/stages/{last_rank}"

    def tell(self, topic: str, step: int, micro: int | None, value: Any) -> None:
        key = f"{self._prefix}/{topic}/{step}/{micro}"
        self._store.set(key, json.dumps(value))
        self._store.add(f"{key}/told", 1)  # unlike `set`, it returns only when it has arrived

    def heard(self, topic: str, step: int, micro: int | None) -> Any:
        """None if no stage has told it."""
        key = f"{self._prefix}/{topic}/{step}/{micro}"
        return json.loads(self._store.get(key)) if self._store.add(f"{key}/told", 0) else None
