"""What the harness asks of one side. It reaches each rank as a JSON file."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from alignment.dump.keys import IGNORED_LABEL as IGNORED_LABEL
from alignment.files import read_json_object
from alignment.spec.capture import CaptureOptions, with_tuples


def _key(default: Any, **limits: float) -> Any:
    """A key of a case file. The harness holds it to these limits, which have pydantic's names."""
    return field(default=default, metadata=limits)


@dataclass(frozen=True)
class Parallel:
    tp: int = _key(1, gt=0)
    sp: bool = False
    ep: int = _key(1, gt=0)
    pp: int = _key(1, gt=0)
    # Ranks that see different microbatches; by default the fewest that `ep` needs. Experts are spread over the
    # tp x cp x dp ranks of a stage.
    dp: int = _key(0, gt=0)
    cp: int = _key(1, gt=0)  # ranks that share the tokens of each row
    vpp: int = _key(1, gt=0)  # virtual stages on each pipeline rank
    sharded_optimizer: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "sp", self.sp and self.tp > 1)
        object.__setattr__(self, "dp", self.dp or self.ep // math.gcd(self.ep, self.tp * self.cp))

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.pp * self.dp


@dataclass(frozen=True)
class Lora:
    rank: int = _key(4, gt=0)
    alpha: float = _key(8.0, gt=0)
    targets: tuple[str, ...] = ("o_proj", "down_proj")  # linear layers, by their last name in the checkpoint

    def adapts(self, name: str) -> bool:
        """Of a tensor in the checkpoint."""
        return name.endswith(tuple(f".{target}.weight" for target in self.targets))


@dataclass(frozen=True)
class Recipe:
    """The `train` section of a case; docs/cases.md defines each key."""

    steps: int = _key(3, gt=0)
    seed: int = _key(42, ge=0)
    microbatches: int = _key(2, gt=0)
    micro_batch_size: int = _key(2, gt=0)
    lr: float = _key(1e-3, ge=0)
    min_lr: float = _key(0.0, ge=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: int = _key(0, ge=0)
    schedule_steps: int = _key(200, gt=0)
    weight_decay: float = _key(0.1, ge=0)
    adam_beta1: float = _key(0.9, ge=0, lt=1)
    adam_beta2: float = _key(0.95, ge=0, lt=1)
    adam_eps: float = _key(1e-8, gt=0)
    clip_grad: float = _key(1.0, ge=0)
    mtp_loss_weight: float = _key(0.1, ge=0)
    indexer_loss_weight: float = _key(0.0, ge=0)
    recompute: bool = False
    pad_multiple: int | None = _key(None, gt=0)  # None leaves padding to the stack's own rule
    aux_loss_weight: float = _key(0.0, ge=0)
    router_bias_update_rate: float = _key(0.0, ge=0)
    lora: Lora | None = None
    frozen: tuple[str, ...] = ()  # shell patterns over the checkpoint's names
    packing: bool = False
    resume_after: int | None = _key(None, gt=0)

    def __post_init__(self) -> None:
        if self.warmup_steps >= self.schedule_steps:
            raise ValueError("warmup_steps must be below schedule_steps")
        if self.min_lr > self.lr:
            raise ValueError("min_lr must not exceed lr")

    @property
    def balances(self) -> bool:
        """Whether routers count their tokens, and so have to be told of padding."""
        return bool(self.aux_loss_weight or self.router_bias_update_rate)

    def changed(self) -> dict[str, Any]:
        """The keys that are not at their defaults."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value != getattr(Recipe, name)}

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

    def packed(self, multiple: int) -> Batch:
        """As one row. Each document is padded to a multiple, and its positions start from 0."""
        kept = self.position_ids < -(-self.attention_mask.sum(1, keepdims=True) // multiple) * multiple
        return Batch(*(array[kept][None] for array in self))


@dataclass(frozen=True, kw_only=True)
class Job(CaptureOptions):
    """One run of one side: what to capture, and what a backend is to train.

    `checkpoint` is a folder of our own, with this side's config.json and links to the weights. `batches` has
    `input_ids/STEP`, `labels/STEP` and `lengths/STEP`, each `[microbatch, row, ...]`.
    """

    backend: str  # empty for a user's command
    dtype: str  # float32, which a lifted run has too, or bfloat16
    device: str  # cpu or cuda
    recipe: Recipe
    parallel: Parallel
    use_accuracy_compatible: bool = True
    deterministic_mode: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # the stack's own arguments, passed through
    optimizer: str = "reference"  # on Paddle
    patch: str | None = None
    whole_rows: bool = False  # packed documents keep all their padding, and so have the numbers of a padded run
    draw_to: str = ""  # a recipe's side trains nothing, and writes the batches that its own data gives to this file
    recipe_file: str = ""  # which errors name

    def config(self) -> dict[str, Any]:
        return read_json_object(Path(self.checkpoint, "config.json"))

    def step_batches(self, step: int, pad_multiple: int) -> list[Batch]:
        """All microbatches of a step. Data-parallel rank `r` of `n` takes `[r::n]`."""
        batches = self.padded_batches(step, pad_multiple)
        if not self.recipe.packing:
            return batches
        return [each.packed(each.labels.shape[1] if self.whole_rows else pad_multiple) for each in batches]

    def padded_batches(self, step: int, pad_multiple: int) -> list[Batch]:
        """With a row for each sample, all at one length."""
        with np.load(self.batches) as stored:
            ids, labels, lengths = (stored[f"{name}/{step}"] for name in ("input_ids", "labels", "lengths"))
        padding = ((0, 0), (0, 0), (0, -ids.shape[-1] % pad_multiple))
        ids, labels = np.pad(ids, padding), np.pad(labels, padding, constant_values=IGNORED_LABEL)
        positions = np.broadcast_to(np.arange(ids.shape[-1]), ids.shape)
        mask = positions < lengths[..., None]
        return [Batch(*(a.astype(np.int64) for a in micro)) for micro in zip(ids, labels, positions, mask, strict=True)]

    def to_file(self) -> str:
        fields = dataclasses.asdict(self)
        return json.dumps({name: fields[name] for name in ("side", "backend", "run")} | fields, indent=1)

    @classmethod
    def load(cls, path: Path) -> Job:
        data = {name: with_tuples(value) for name, value in read_json_object(path).items()}
        train = {name: with_tuples(value) for name, value in data.pop("recipe").items()}
        if lora := train.get("lora"):
            train["lora"] = Lora(**{name: with_tuples(value) for name, value in lora.items()})
        parallel = Parallel(**data.pop("parallel"))
        return cls(**data, recipe=Recipe(**train), parallel=parallel)
