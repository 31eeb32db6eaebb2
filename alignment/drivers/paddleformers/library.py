"""Building a PaddleFormers model, and computing its loss."""

from __future__ import annotations

import importlib
import re
import tempfile
from pathlib import Path
from typing import Any

import paddle
import paddleformers  # noqa: F401  (it looks for PaddleFleet at import, and must not find a stand-in)
from paddle import nn

from alignment.errors import AlignError, did_you_mean
from alignment.patches.no_fleet import stand_in_for_what_is_absent
from alignment.reference.model.losses import Losses, TokenLoss
from alignment.spec.job import IGNORED_LABEL, Job

# The fused kernels need a GPU and have no float64.
_UNFUSED = {"fuse_rms_norm": False, "_attn_implementation": "eager"}


def load_model(job: Job, model_type: str) -> nn.Layer:
    stand_in_for_what_is_absent()
    modeling = importlib.import_module(f"paddleformers.transformers.{model_type}.modeling")
    # Where there are two, the deprecated class is the one that does not go through PaddleFleet.
    model_class = vars(modeling)[
        max((name for name in vars(modeling) if re.search("ForCausalLM(Deprecated)?$", name)), key=len)
    ]
    # The loader writes a file beside the weights, so each run hands it a folder of links.
    with tempfile.TemporaryDirectory(prefix="align-") as folder:
        for file in Path(job.checkpoint).iterdir():
            Path(folder, file.name).symlink_to(file.resolve())
        config = model_class.config_class.from_pretrained(folder)
        _configure(config, job)
        model = model_class.from_pretrained(folder, config=config, dtype="float32")
    model.train()
    return model


def _configure(config: Any, job: Job) -> None:
    for name in job.options:
        if not hasattr(config, name):
            hint = did_you_mean(name, vars(config))
            raise AlignError(f"sides.{job.side}.options: {type(config).__name__} has no {name!r}{hint}")
    for name, value in (_UNFUSED | job.options).items():
        setattr(config, name, value)


class Objective:
    """The library's own cross-entropy, summed over the labels. Its criterion would take a microbatch's mean."""

    def __init__(self, model: nn.Layer) -> None:
        self.model = model

    def __call__(self, input_ids: paddle.Tensor, labels: paddle.Tensor, position_ids: paddle.Tensor) -> Losses:
        logits = self.model(input_ids=input_ids, position_ids=position_ids, use_cache=False, return_dict=True).logits
        per_token = self.model.criterion.loss_func(logits.astype("float32"), labels.unsqueeze(-1)).squeeze(-1)
        counted = labels != IGNORED_LABEL
        total = (per_token * counted.astype(per_token.dtype)).sum()
        return Losses(total, TokenLoss(total, int(counted.sum()), per_token.detach()))
