"""PaddleFormers' own classes."""

from __future__ import annotations

from typing import Any

from alignment.capture.frameworks.paddle_stack import PaddleStack


class PaddleFormersStack(PaddleStack):
    name_map = "paddleformers"

    def routed_sum(self, block: Any) -> tuple[Any, str] | None:
        """Its experts are a list, which the block goes through in a method of its own."""
        return (
            (block, "moe") if callable(getattr(block, "moe", None)) and not getattr(block, "fd_fallback", 0) else None
        )


STACK = PaddleFormersStack
