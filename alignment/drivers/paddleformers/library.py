"""Building a PaddleFormers model, and computing its loss."""

from __future__ import annotations

import importlib
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import paddle
import paddleformers  # it looks for PaddleFleet at import, and must not find a stand-in
from paddle import nn

from alignment.drivers.aux_loss import AuxiliaryLoss
from alignment.drivers.failures import done_by
from alignment.errors import AlignError, did_you_mean
from alignment.patches.no_fleet import stand_in_for_what_is_absent
from alignment.reference.model.losses import Losses, TokenLoss
from alignment.spec.job import IGNORED_LABEL, Job
from alignment.spec.model import ModelConfig

LIBRARY = "PaddleFormers"
# The fused kernels need a GPU and have no float64.
_UNFUSED = {"fuse_rms_norm": False, "_attn_implementation": "eager"}


def load_model(job: Job, fleet_settings: dict[str, Any] | None = None) -> nn.Layer:
    """With `fleet_settings`, the class that PaddleFleet builds."""
    described = ModelConfig(job.config())
    stand_in_for_what_is_absent()
    # The loader writes a file beside the weights, so each run hands it a folder of links.
    with done_by(LIBRARY, f"build {described.model_type}"), tempfile.TemporaryDirectory(prefix="align-") as folder:
        model_class = _model_class(described.model_type, through_fleet=fleet_settings is not None)
        for file in Path(job.checkpoint).iterdir():
            Path(folder, file.name).symlink_to(file.resolve())
        config_class = model_class.config_class or importlib.import_module("paddleformers.transformers").AutoConfig
        config = config_class.from_pretrained(folder)
        _spell_out(config, described)
        _configure(config, job, fleet_settings)
        # Each rank reads the whole checkpoint. Together, they would pass its tensors on through their GPUs.
        with mock.patch.multiple(paddle.distributed, get_rank=lambda *_: 0, get_world_size=lambda *_: 1):
            model = model_class.from_pretrained(folder, config=config, dtype="float32")
    model.train()
    return model


def _model_class(model_type: str, *, through_fleet: bool) -> Any:
    """Where there are two, the deprecated class is the one that does not go through PaddleFleet."""
    refusal = f"{LIBRARY} cannot build {model_type}"
    needs_fleet = AlignError(f"{refusal}: it has this model only through PaddleFleet, which this backend does not use")
    folders = [path.parent.name for path in Path(paddleformers.__file__).parent.glob("transformers/*/modeling.py")]
    if model_type not in folders:
        raise AlignError(f"{refusal}: it has no model of that type{did_you_mean(model_type, folders)}")
    try:
        modeling = importlib.import_module(f"paddleformers.transformers.{model_type}.modeling")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("paddlefleet") and not through_fleet:
            raise needs_fleet from error
        raise
    own = {name: each for name, each in vars(modeling).items() if getattr(each, "__module__", "") == modeling.__name__}
    if not (names := [name for name in own if re.search("ForCausalLM(Deprecated)?$", name)]):
        raise AlignError(f"{refusal}: it has no class for the text model alone")
    if not (fitting := [name for name in names if getattr(own[name], "is_fleet", False) == through_fleet]):
        raise (
            AlignError(f"{refusal} through PaddleFleet; use the backend paddleformers")
            if through_fleet
            else needs_fleet
        )
    return own[max(fitting, key=len)]


def _spell_out(config: Any, described: ModelConfig) -> None:
    """Set the keys that config.json leaves out, where the library's default differs from the usual meaning."""
    if getattr(config, "num_nextn_predict_layers", 0):
        config.num_nextn_predict_layers = described.mtp_layers
    rope = getattr(config, "rope_parameters", None)
    if isinstance(rope, dict) and rope.get("rope_type") == "default":
        rope.setdefault("factor", 1.0)  # latent attention reads it even when RoPE is not scaled


def _configure(config: Any, job: Job, fleet_settings: dict[str, Any] | None) -> None:
    """PaddleFleet's own config takes over every attribute of this one."""
    defaults, known = _UNFUSED, [config]
    if fleet_settings is not None:
        defaults = fleet_settings
        known += [importlib.import_module("paddleformers.transformers.gpt_provider").GPTModelProvider]
    for name in job.options:
        if name not in defaults and not any(hasattr(each, name) for each in known):
            hint = did_you_mean(name, vars(config))
            raise AlignError(f"sides.{job.side}.options: {type(config).__name__} has no {name!r}{hint}")
    for name, value in (defaults | job.options).items():
        setattr(config, name, value)


def _document_ends(positions: paddle.Tensor) -> paddle.Tensor:
    """The library's mask for one packed row: for each key, the first query that no longer sees it."""
    starts = positions.numpy()[0] == 0
    ends = np.append(np.flatnonzero(starts)[1:], len(starts))
    return paddle.to_tensor(ends[starts.cumsum() - 1].reshape(1, 1, -1, 1), "int32")


class Objective:
    """The library's own cross-entropy, summed over the labels. Its criterion would take a microbatch's mean."""

    def __init__(self, model: nn.Layer, aux_loss_weight: float, *, packed: bool = False) -> None:
        self.model, self.aux_loss, self.packed = model, AuxiliaryLoss(model, aux_loss_weight), packed

    def __call__(
        self,
        input_ids: paddle.Tensor,
        labels: paddle.Tensor,
        position_ids: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
    ) -> Losses:
        self.aux_loss.real = attention_mask
        with done_by(LIBRARY, f"run {self.model.config.model_type}"):
            batch = {"input_ids": input_ids, "position_ids": position_ids}
            if self.packed:
                batch["attn_mask_startend_row_indices"] = _document_ends(position_ids)
            result = self.model(**batch, use_cache=False, return_dict=True)
        logits = result[0] if isinstance(result, tuple) else result.logits
        per_token = self.model.criterion.loss_func(logits.astype("float32"), labels.unsqueeze(-1)).squeeze(-1)
        counted = labels != IGNORED_LABEL
        total = (per_token * counted.astype(per_token.dtype)).sum()
        main = TokenLoss(total, int(counted.sum()), per_token.detach())
        return Losses(self.aux_loss.added_to(total, main.labels, result), main)
