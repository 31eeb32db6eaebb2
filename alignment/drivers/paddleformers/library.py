"""Building a PaddleFormers model, and computing its loss."""

from __future__ import annotations

import importlib
import tempfile
from pathlib import Path
from typing import Any

import paddle
import paddleformers  # noqa: F401  (it looks for PaddleFleet at import, and must not find a stand-in)
from paddle import nn

from alignment.capture.paddle_lift import lift
from alignment.errors import AlignError, did_you_mean
from alignment.patches.no_fleet import stand_in_for_what_is_absent
from alignment.reference.model.losses import LanguageLoss, Losses
from alignment.spec.job import IGNORED_LABEL, Job

# The classes that do not go through PaddleFleet.
_CLASSES = {"glm4_moe": "Glm4MoeForCausalLMDeprecated", "llama": "LlamaForCausalLM"}
# The fused kernels need a GPU and have no float64.
_UNFUSED = {"fuse_rms_norm": False, "_attn_implementation": "eager"}


def load_model(job: Job, model_type: str) -> nn.Layer:
    stand_in_for_what_is_absent()
    modeling = importlib.import_module(f"paddleformers.transformers.{model_type}.modeling")
    model_class = getattr(modeling, _CLASSES[model_type])
    # The loader writes a file beside the weights, so each run hands it a folder of links.
    with tempfile.TemporaryDirectory(prefix="align-") as folder:
        for file in Path(job.checkpoint).iterdir():
            Path(folder, file.name).symlink_to(file.resolve())
        config = model_class.config_class.from_pretrained(folder)
        _configure(config, job)
        model = model_class.from_pretrained(folder, config=config, dtype="float32")
    model.train()
    return model


def lift_loaded(model: nn.Layer) -> None:
    """The loader has no float64, so the lift follows it. RoPE's frequencies were computed before, and are redone."""
    lift()
    model.to(dtype="float64")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)


def _configure(config: Any, job: Job) -> None:
    for name in job.options:
        if not hasattr(config, name):
            hint = did_you_mean(name, vars(config))
            raise AlignError(f"sides.{job.side}.options: {type(config).__name__} has no {name!r}{hint}")
    for name, value in (_UNFUSED | job.options).items():
        setattr(config, name, value)


class _PerToken(nn.Layer):
    def __init__(self, criterion: nn.Layer) -> None:
        super().__init__()
        self.criterion = criterion

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return self.criterion.loss_func(logits.astype("float32"), labels.unsqueeze(-1)).squeeze(-1)


class Objective(nn.Layer):
    """The library's own cross-entropy, summed over the labels. Its criterion would take a microbatch's mean."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__()
        self.model, self.loss = model, LanguageLoss(_PerToken(model.criterion))

    def forward(self, input_ids: paddle.Tensor, labels: paddle.Tensor, position_ids: paddle.Tensor) -> Losses:
        logits = self.model(input_ids=input_ids, position_ids=position_ids, use_cache=False, return_dict=True).logits
        main = self.loss(logits, labels, labels != IGNORED_LABEL)
        return Losses(main.total, main)
