"""What `paddleformers-cli train` has no key for: a CPU, the float64 run, and a machine without PaddleFleet."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import paddle

from alignment.errors import AlignError
from alignment.patches.registry import patch, wrap

Note = Callable[[str, str, Any, Any], None]  # a reason, what is changed, its old value and its new one

NO_FLEET = "for running without PaddleFleet"


def install(note: Note, *, cpu: bool, lifted: bool, mtp: bool) -> None:
    if cpu:
        nothing_to_wait_for()
    if cpu or lifted:
        unfused_norms(note, "for a CPU" if cpu else "for the float64 run")
    if importlib.util.find_spec("paddlefleet") is None:
        plain_classes(note, mtp)


@patch
def nothing_to_wait_for() -> None:
    """The Trainer waits for a GPU before it averages the gradients."""
    wrap(paddle.device, "synchronize")(lambda *_: None)


@patch
def unfused_norms(note: Note, reason: str) -> None:
    """The fused RMS norm needs a GPU, and has no float64."""
    from paddleformers.transformers.configuration_utils import LlmMetaConfig

    @wrap(LlmMetaConfig, "set_llm_config")
    def set_llm_config(original: Callable[..., None], config: Any, arguments: Any) -> None:
        original(config, arguments)
        if getattr(config, "fuse_rms_norm", True):
            config.fuse_rms_norm = False
            note(reason, "fuse_rms_norm", True, False)


@patch
def plain_classes(note: Note, mtp: bool) -> None:
    """Where the usual class is built by PaddleFleet, the library keeps its earlier one as `...Deprecated`."""
    from paddleformers.transformers import AutoModelForCausalLM

    @wrap(AutoModelForCausalLM, "_get_model_class_from_config")
    def model_class(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        if not getattr(found, "is_fleet", False):
            return found
        if not (plain := getattr(importlib.import_module(found.__module__), f"{found.__name__}Deprecated", None)):
            raise AlignError(f"PaddleFormers builds {found.__name__} only through PaddleFleet, which is not installed")
        if mtp:
            raise AlignError(
                f"{found.__name__} has MTP only through PaddleFleet, which is not installed. To compare the rest, "
                "remove num_nextn_predict_layers and mtp_num_layers from both recipes"
            )
        note(NO_FLEET, "model class", found.__name__, plain.__name__)
        return plain
