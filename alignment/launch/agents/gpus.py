"""Which GPUs a framework can really use. Counting is not enough: torch counts through NVML, without starting CUDA."""

from __future__ import annotations

from typing import Any


def _torch(needed: int) -> list[str]:
    import torch

    if not torch.backends.cuda.is_built():
        raise RuntimeError(f"torch {torch.__version__} is a CPU build")
    torch.cuda.init()
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    for index in range(min(needed, len(names))):
        torch.ones(1, device=f"cuda:{index}").sum().item()
    return names


def _paddle(needed: int) -> list[str]:
    import paddle

    if not paddle.device.is_compiled_with_cuda():
        raise RuntimeError(f"paddle {paddle.__version__} is a CPU build")
    names = [paddle.device.cuda.get_device_name(index) for index in range(paddle.device.cuda.device_count())]
    for index in range(min(needed, len(names))):
        paddle.set_device(f"gpu:{index}")
        paddle.ones([1]).sum().item()
    return names


def usable(framework: str, needed: int) -> dict[str, Any]:
    """`names`, or else a `problem`. A kernel runs on the first `needed`, since a build may have none for this GPU."""
    try:
        return {"names": (_torch if framework == "torch" else _paddle)(needed), "problem": ""}
    except Exception as error:
        return {"names": [], "problem": " ".join(str(error).split())[:400] or type(error).__name__}
