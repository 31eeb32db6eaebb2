"""PaddleFleet. Untested: it cannot be installed without a GPU."""

from __future__ import annotations

from alignment.capture.frameworks.paddle_stack import PaddleStack


class PaddleFleetStack(PaddleStack):
    name_map = "paddlefleet"
    priority = 1  # PaddleFormers derives some of its models from PaddleFleet's
    untapped = r"(core_attention|\.embedding)$"


STACK = PaddleFleetStack
