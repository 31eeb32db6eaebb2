"""What the harness asks of one side. It reaches each rank as a JSON file."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alignment.capture.selection import Selection, Tap
from alignment.files import read_json_object

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Parallel:
    tp: int = 1
    sp: bool = False
    ep: int = 1
    pp: int = 1
    dp: int = 1  # ranks that see different microbatches. Experts are spread over the tp x dp ranks of a stage.

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp


@dataclass(frozen=True)
class Recipe:
    """The `train` section of a case; docs/cases.md defines each key."""

    steps: int
    seed: int
    microbatches: int
    micro_batch_size: int
    lr: float
    min_lr: float
    lr_schedule: str
    warmup_steps: int
    schedule_steps: int
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_eps: float
    clip_grad: float
    mtp_loss_weight: float
    indexer_loss_weight: float
    recompute: bool
    pad_multiple: int | None  # None leaves padding to the stack's own rule

    def lr_at(self, step: int) -> float:
        """Megatron's schedule, which has advanced `step - 1` times when `step` begins."""
        done = step - 1
        if self.warmup_steps and done <= self.warmup_steps:
            return self.lr * done / self.warmup_steps
        if self.lr_schedule == "constant":
            return self.lr
        progress = min(1.0, (done - self.warmup_steps) / (self.schedule_steps - self.warmup_steps))
        left = 1 - progress if self.lr_schedule == "linear" else 0.5 * (math.cos(math.pi * progress) + 1)
        return self.min_lr + left * (self.lr - self.min_lr)


class Batch(NamedTuple):
    """One microbatch: int64 arrays of `[rows, length]`, padded on the right."""

    input_ids: np.ndarray
    labels: np.ndarray  # already shifted: the token that follows, or IGNORED_LABEL
    position_ids: np.ndarray
    attention_mask: np.ndarray  # 1 on real tokens. Attention is causal alone, which already hides padding from them.


@dataclass(frozen=True)
class Job:
    side: str
    backend: str
    run: str  # ties the ranks of one dump together
    checkpoint: str  # a folder of our own: this side's config.json, and links to the weights
    batches: str  # an .npz with `input_ids/STEP`, `labels/STEP` and `lengths/STEP`, each `[microbatch, row, ...]`
    out: str
    precision: str  # lifted, float32 or bfloat16
    device: str  # cpu or cuda
    recipe: Recipe
    parallel: Parallel
    selection: Selection
    use_accuracy_compatible: bool = True
    deterministic_mode: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # the stack's own arguments, passed through
    patch: str | None = None
    reference: str | None = None  # the dump to isolate against

    @property
    def lifted(self) -> bool:
        return self.precision == "lifted"

    def config(self) -> dict[str, Any]:
        return read_json_object(Path(self.checkpoint, "config.json"))

    def step_batches(self, step: int, pad_multiple: int) -> list[Batch]:
        """All microbatches of a step, at one length. Data-parallel rank `r` of `n` takes `[r::n]`."""
        with np.load(self.batches) as stored:
            ids, labels, lengths = (stored[f"{name}/{step}"] for name in ("input_ids", "labels", "lengths"))
        padding = ((0, 0), (0, 0), (0, -ids.shape[-1] % pad_multiple))
        ids, labels = np.pad(ids, padding), np.pad(labels, padding, constant_values=IGNORED_LABEL)
        positions = np.broadcast_to(np.arange(ids.shape[-1]), ids.shape)
        mask = positions < lengths[..., None]
        return [Batch(*(a.astype(np.int64) for a in micro)) for micro in zip(ids, labels, positions, mask, strict=True)]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    @classmethod
    def load(cls, path: Path) -> Job:
        data = read_json_object(path)
        selection = data.pop("selection")
        selection |= {name: tuple(value) for name, value in selection.items() if isinstance(value, list)}
        selection["taps"] = tuple(Tap(**{**tap, "kinds": tuple(tap["kinds"])}) for tap in selection["taps"])
        recipe, parallel = Recipe(**data.pop("recipe")), Parallel(**data.pop("parallel"))
        return cls(**data, recipe=recipe, parallel=parallel, selection=Selection(**selection))
