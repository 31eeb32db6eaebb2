"""What the harness may know about each backend without importing it."""

from __future__ import annotations

from dataclasses import dataclass

from alignment.spec.job import Parallel, Recipe

# The keys of `train` that not every backend has.
FEATURES = ("recompute", "aux_loss_weight", "router_bias_update_rate", "lora", "frozen", "packing", "resume_after")


@dataclass(frozen=True)
class Preload:
    """What a parent imports before workers on the CPU are forked from it. A new worker imports the same first."""

    modules: tuple[str, ...]
    loggers: tuple[str, ...] = ()  # modules that read a rank's number at import, but only to decide who may print


@dataclass(frozen=True)
class Backend:
    """`alignment.drivers.NAME.train` has the function `train(job, ready)`, which each rank calls."""

    framework: str
    preload: Preload
    parallel: tuple[str, ...] = ()  # the fields of `Parallel` that may differ from their defaults
    precisions: tuple[str, ...] = ("lifted", "float32", "bfloat16")
    extra_losses: bool = True  # whether it has MTP and the indexer loss
    features: tuple[str, ...] = ()  # those of `FEATURES` that it has
    own_code: tuple[str, ...] = ()  # the parts that are this project's reference, and no shipped library's
    workflow: str = ""  # the library's own training command, where the side is a recipe for it and not a `backend`
    gpu_package: str = ""  # a package that it needs, which `align setup` does not install and which needs a GPU
    like: str = ""  # the backend whose variables and hooks it shares

    def unsupported(self, parallel: Parallel) -> list[str]:
        changed = [name for name, value in vars(parallel).items() if value != getattr(Parallel(), name)]
        return [name for name in changed if name not in self.parallel]

    def lacks(self, recipe: Recipe) -> list[str]:
        return [name for name in FEATURES if getattr(recipe, name) and name not in self.features]


_MEGATRON = Preload(("alignment.drivers.megatron.on_cpu",), ("swift.utils.logger", "mcore_bridge.utils.logger"))
_TRANSFORMERS = Preload(("alignment.drivers.transformers.train",))
_PADDLE = Preload(("alignment.drivers.paddle.train",), ("paddle.hapi.logger",))
_PADDLEFORMERS = Preload(("alignment.drivers.paddleformers.train",), _PADDLE.loggers)
_SWIFT_SFT = Preload(("alignment.drivers.swift_sft.on_cpu",), _MEGATRON.loggers)
_PADDLEFORMERS_CLI = Preload(("alignment.drivers.paddleformers_cli.train",), _PADDLE.loggers)
_BALANCING = ("aux_loss_weight", "router_bias_update_rate")
_TUNING = ("frozen", "lora")
_RESUME = ("resume_after",)
_SHARDED = ("dp", "sharded_optimizer")

BACKENDS = {
    "megatron": Backend(
        "torch",
        _MEGATRON,
        ("tp", "sp", "ep", "pp", "vpp", "cp", *_SHARDED),
        features=("recompute", "packing", *_BALANCING, *_TUNING, *_RESUME),
    ),
    "transformers": Backend(
        "torch",
        _TRANSFORMERS,
        _SHARDED,
        extra_losses=False,
        features=("aux_loss_weight", "packing", *_TUNING, *_RESUME),
    ),
    "paddle": Backend(
        "paddle",
        _PADDLE,
        ("tp", "sp", "ep", "pp", *_SHARDED),
        features=("packing", *_BALANCING, *_TUNING, *_RESUME),
        own_code=("model", "optimizer"),
    ),
    "paddleformers": Backend(
        "paddle",
        _PADDLEFORMERS,
        _SHARDED,
        precisions=("lifted", "float32"),
        extra_losses=False,
        features=("aux_loss_weight", "packing", *_TUNING, *_RESUME),
        own_code=("optimizer",),
    ),
    "paddlefleet": Backend(
        "paddle",
        Preload(("alignment.drivers.paddlefleet.train",), _PADDLE.loggers),
        precisions=("lifted", "float32"),
        extra_losses=False,
        features=("frozen", *_RESUME),
        own_code=("optimizer",),
        gpu_package="paddlefleet",
    ),
    "swift_sft": Backend(
        "torch",
        _SWIFT_SFT,
        ("tp", "sp", "ep", "pp", "vpp", "cp", "dp"),
        features=_RESUME,
        workflow="megatron sft",
        like="megatron",
    ),
    "paddleformers_cli": Backend(
        "paddle", _PADDLEFORMERS_CLI, workflow="paddleformers-cli train", like="paddleformers"
    ),
}
