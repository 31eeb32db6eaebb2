"""The parts of the stack that can be pinned."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Component:
    framework: str
    distributions: tuple[str, ...]  # the names that its wheel may carry
    repository: str
    buildable: bool = True  # whether a plain wheel build of its repository works


COMPONENTS = {
    "megatron": Component("torch", ("megatron-core",), "https://github.com/NVIDIA/Megatron-LM"),
    "ms-swift": Component("torch", ("ms-swift",), "https://github.com/modelscope/ms-swift"),
    "mcore-bridge": Component("torch", ("mcore-bridge",), "https://github.com/modelscope/mcore-bridge"),
    "paddle": Component(
        "paddle", ("paddlepaddle", "paddlepaddle-gpu"), "https://github.com/PaddlePaddle/Paddle", buildable=False
    ),
    "paddleformers": Component("paddle", ("paddleformers",), "https://github.com/PaddlePaddle/PaddleFormers"),
    "paddlefleet": Component("paddle", ("paddlefleet",), "https://github.com/PaddlePaddle/PaddleFleet"),
    "paddlefleet-ops": Component(
        "paddle", ("paddlefleet-ops",), "https://github.com/PaddlePaddle/PaddleFleet", buildable=False
    ),
}
