"""Only a pipeline's last stage sees how the trainer scales a microbatch's loss. It tells the earlier ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from megatron.core import parallel_state

if TYPE_CHECKING:
    from alignment.capture.session import Session


def _store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def _key(step: int, micro: int | None) -> str:
    return f"align/scale/{parallel_state.get_pipeline_model_parallel_last_rank()}/{step}/{micro}"


def announce(step: int, micro: int | None, scale: float) -> None:
    _store().set(_key(step, micro), repr(scale))
    _store().get(_key(step, micro))  # it has arrived before any gradient is sent


def listen(session: Session, model: torch.nn.Module) -> None:
    recorder = session.recorder

    def on_result(_: Any, arguments: Any, result: Any) -> None:
        key, micro = _key(recorder.step, recorder.micro), recorder.micro

        def on_gradient(_: Any) -> None:
            if _store().check([key]):
                recorder.scales[micro] = float(_store().get(key))

        if isinstance(result, torch.Tensor) and result.requires_grad and not session.done:
            result.register_hook(on_gradient)

    model.register_forward_hook(on_result)
