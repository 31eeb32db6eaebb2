"""What each setting does when it differs, and at which step."""

from __future__ import annotations

import math
from typing import NamedTuple

from alignment.dump.keys import Phase
from alignment.recipes.recipe import Settings

_STEPS_SEARCHED = 100_000


class Effect(NamedTuple):
    phase: Phase
    cause: str


_BETA = "Adam's bias correction cancels it at step 1, so the weights part at the second update, and the losses after it"
_RATE = "the learning rates differ from this step on"
_KERNELS = "other kernels are chosen, so the bits differ; the logic does not"
_DROPOUT = "activations are dropped at different rates"
_ADAPTER_SCALE = "the adapters are scaled differently; while they are still zero, only their gradients show it"

EFFECTS = {
    "tuning": Effect("load", "one side trains adapters, and the other the weights"),
    "objective": Effect("load", "the sides train for different objectives, on differently built batches"),
    "lora_rank": Effect("load", "the adapters have different shapes"),
    "lora_targets": Effect("load", "different modules get adapters"),
    "epochs": Effect("load", "the runs have different lengths, unless the size of the data makes them equal"),
    "truncation": Effect("load", "a sample that is too long is cut or dropped differently"),
    "precision": Effect("load", "the weights are held in different dtypes, so every tensor differs"),
    "steps": Effect("load", "one run ends earlier"),
    "global_batch_size": Effect("load", "a step takes a different number of samples"),
    "micro_batch_size": Effect(
        "load", "samples are grouped, padded and averaged differently, and anchors do not pair up"
    ),
    "max_length": Effect("load", "a sample longer than the smaller is cut or dropped on one side only"),
    "shuffle": Effect("load", "the samples come in another order"),
    "seed": Effect(
        "load", "whatever is random differs: the order of samples, dropout, and weights that are not loaded"
    ),
    "packing": Effect("load", "one side packs several samples into a row"),
    "padding_free": Effect("load", "one side joins a microbatch's rows, and the other pads them"),
    "padding": Effect(
        "load",
        "rows are padded to different multiples, because of the layouts or fp8. That changes per-token hashes and, "
        "with sparse attention, the indexer's loss and top-k ties",
    ),
    "mtp_layers": Effect("load", "the models differ in their MTP layers, and so in every gradient"),
    "fp8": Effect("forward", "matrix products are computed in different formats"),
    "hidden_dropout": Effect("forward", _DROPOUT),
    "attention_dropout": Effect("forward", _DROPOUT),
    "label_smoothing": Effect("forward", "the recipes ask for different losses; stock trainers read it only in DPO"),
    "dpo_beta": Effect("forward", "the preference losses differ"),
    "dpo_loss": Effect("forward", "the preference losses differ"),
    "lora_alpha": Effect("backward", _ADAPTER_SCALE),
    "rslora": Effect("backward", _ADAPTER_SCALE),
    "lora_dropout": Effect("backward", "the adapters' inputs are dropped at different rates"),
    "frozen": Effect("backward", "different parameters are trained"),
    "z_loss_weight": Effect("backward", "the routers' gradients differ, and those of all that lies before them"),
    "deterministic_mode": Effect("forward", _KERNELS),
    "use_accuracy_compatible": Effect("forward", _KERNELS),
    "mtp_loss_weight": Effect("backward", "the MTP loss pulls with a different weight on every parameter"),
    "aux_loss_weight": Effect("backward", "the routers' gradients differ, and those of all that lies before them"),
    "indexer_loss_weight": Effect("backward", "the indexers' gradients differ; at 0 an indexer is not trained"),
    "loss_gradient_dtype": Effect(
        "backward", "Megatron's fused cross-entropy rounds its gradient to bfloat16, so gradients are 1e-3 apart"
    ),
    "float32_gradients": Effect("backward", "gradients are summed in different precisions"),
    "optimizer": Effect("update", "the updates follow different rules"),
    "clip": Effect("update", "gradients are scaled differently once their norm is above a limit; 0 is no limit"),
    "learning_rate": Effect("update", _RATE),
    "lr_schedule": Effect("update", _RATE),
    "warmup_steps": Effect("update", _RATE),
    "decay_steps": Effect("update", _RATE),
    "min_lr": Effect("update", _RATE),
    "adam_beta1": Effect("update", _BETA),
    "adam_beta2": Effect("update", _BETA),
    "adam_epsilon": Effect("update", "the updates differ, most where gradients are small"),
    "weight_decay": Effect("update", "the weights shrink at different rates"),
    "router_bias_rate": Effect(
        "update", "the routers' selection biases move differently, and other experts get chosen"
    ),
}


def first_step(name: str, paddle: Settings, swift: Settings) -> int:
    if name == "steps":
        return int(min(paddle[name].value, swift[name].value)) + 1
    if EFFECTS[name].cause == _BETA:
        return 2
    if name in ("adam_epsilon", "weight_decay", "optimizer"):
        return 2 if paddle["warmup_steps"].value and swift["warmup_steps"].value else 1  # warm-up starts from 0
    if EFFECTS[name].cause == _RATE:
        # Paddle's schedule with this one setting from ms-swift's, so that each difference gets its own step.
        changed = swift | paddle | {name: swift[name]}
        steps = range(1, _STEPS_SEARCHED)
        return next((step for step in steps if not math.isclose(_rate(paddle, step), _rate(changed, step))), 1)
    return 1


def _rate(settings: Settings, step: int) -> float:
    """Exact enough to tell where two schedules start to differ. All except the constant one fall after warm-up."""
    values = (
        settings[name].value if name in settings else 0
        for name in ("learning_rate", "warmup_steps", "min_lr", "decay_steps")
    )
    peak, warmup, floor, length = (value if isinstance(value, int | float) else 0 for value in values)
    done, style = step - 1, settings["lr_schedule"].value
    if done < warmup:
        return float(peak * done / warmup)
    if style == "constant":
        return float(peak)
    progress = min((done - warmup) / max((length or _STEPS_SEARCHED) - warmup, 1), 1)
    left = (1 + math.cos(math.pi * progress)) / 2 if style == "cosine" else 1 - progress
    return float(floor + left * (peak - floor))
