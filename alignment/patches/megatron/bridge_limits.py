"""Refusing a model that this mcore-bridge builds, but would then load wrongly or fail to run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from alignment.errors import AlignError
from alignment.patches.registry import patch, wrap


@patch
def refuse_unsupported() -> None:
    """An older bridge lacks parts that a newer Megatron or checkpoint needs, and says so late or never."""
    import mcore_bridge
    from mcore_bridge.model import register

    @wrap(register.ModelLoader, "build_model")
    def build(original: Callable[..., torch.nn.Module], *args: Any, **kwargs: Any) -> torch.nn.Module:
        model = original(*args, **kwargs)
        if reasons := list(_unsupported(model)):
            raise AlignError(
                f"mcore-bridge {mcore_bridge.__version__} ({Path(mcore_bridge.__file__).parent}) cannot run this "
                f"model on this Megatron: {'; '.join(reasons)}. Install a newer mcore-bridge"
            )
        return model


def _unsupported(model: Any) -> Iterator[str]:
    import mcore_bridge
    from mcore_bridge.model import GPTModel, modules
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    config, absorbed = model.config, "AbsorbedMLASelfAttention"
    if any(type(each).__name__ == absorbed for each in model.modules()) and not hasattr(modules, absorbed):
        yield "Megatron builds sparse attention on absorbed MLA, which the bridge does not have"
    every = getattr(config.hf_config, "index_topk_freq", None) or 1
    used = getattr(config, "dsa_indexer_topk_freq", 1)
    if every != used and "dsa_indexer_topk_freq" not in mcore_bridge.hf_to_mcore_config(config.hf_config):
        yield f"layers share indexers (index_topk_freq is {every}), and the bridge does not read that setting"
    names = inspect.unwrap(GPTModel._postprocess).__code__.co_names
    called = [name for name in names if name.endswith("_to_tracker")]
    if config.mtp_num_layers and called and not any(hasattr(MTPLossLoggingHelper, name) for name in called):
        yield f"the bridge logs the MTP loss with {called[0]}, which this Megatron does not have"
