"""The case file. docs/cases.md describes each key."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from alignment.case.launch_options import LaunchOptions, Value, VariableName
from alignment.compare.policy import KnownDivergence, Waiver
from alignment.validation import Strict

Precision = Literal["lifted", "float32", "bfloat16"]
BackendName = Literal["megatron", "transformers", "paddle", "paddleformers"]
SideName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]*$", max_length=40)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def _word(value: object) -> object:
    """YAML reads an unquoted number or `false` in a command as no string."""
    return str(value).lower() if isinstance(value, int | float) else value


class Data(Strict):
    path: str | None = None
    seed: NonNegativeInt = 0
    length: Annotated[int, Field(ge=4)] = 57


class Train(Strict):
    steps: PositiveInt = 3
    seed: NonNegativeInt = 42
    microbatches: PositiveInt = 2
    micro_batch_size: PositiveInt = 2
    lr: NonNegativeFloat = 1e-3
    min_lr: NonNegativeFloat = 0.0
    lr_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    schedule_steps: PositiveInt = 200
    weight_decay: NonNegativeFloat = 0.1
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.95
    adam_eps: PositiveFloat = 1e-8
    clip_grad: NonNegativeFloat = 1.0
    mtp_loss_weight: NonNegativeFloat = 0.1
    indexer_loss_weight: NonNegativeFloat = 0.0
    recompute: bool = False
    pad_multiple: PositiveInt | None = None

    @model_validator(mode="after")
    def _schedule_is_possible(self) -> Self:
        if self.warmup_steps >= self.schedule_steps:
            raise ValueError("warmup_steps must be below schedule_steps")
        if self.min_lr > self.lr:
            raise ValueError("min_lr must not exceed lr")
        return self


class ParallelOptions(Strict):
    tp: PositiveInt = 1
    sp: bool = False
    ep: PositiveInt = 1
    pp: PositiveInt = 1
    dp: PositiveInt | None = None  # the fewest that `ep` needs


class CommandOptions(Strict):
    """The `options` of a side that is a command; `align capture` has the same."""

    te_off: bool = False
    pad_multiple: PositiveInt | None = None
    names: Patterns = ()


class Side(Strict):
    backend: BackendName | None = None
    command: Annotated[list[Annotated[str, BeforeValidator(_word)]], Field(min_length=1)] | None = None
    python: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    parallel: ParallelOptions = ParallelOptions()
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}
    options: dict[str, Any] = {}
    env: dict[VariableName, Value] = {}
    patch: str | None = None
    use_accuracy_compatible: bool | None = None
    deterministic_mode: bool | None = None

    @model_validator(mode="after")
    def _a_command_stands_alone(self) -> Self:
        if self.command is None:
            return self
        if unused := [key for key in ("backend", "patch", "train") if getattr(self, key)]:
            raise ValueError(f"{unused[0]} has no effect on a side that is a command")
        if self.parallel != ParallelOptions():
            raise ValueError("parallel has no effect on a side that is a command, which starts its own ranks")
        return self


class Capture(Strict):
    steps: tuple[PositiveInt, ...] | Literal["all"] | None = None  # None: the first three and the last
    include: Patterns = ("*",)
    exclude: Patterns = ()


class Case(Strict):
    description: str = ""
    model: dict[str, Any]
    data: Data = Data()
    train: Train = Train()
    precision: Precision = "lifted"
    sides: dict[SideName, Side]
    capture: Capture = Capture()
    use_accuracy_compatible: bool = True
    deterministic_mode: bool = True
    prove_determinism: bool = False
    waive: tuple[Waiver, ...] = ()
    known: tuple[KnownDivergence, ...] = ()
    timeout: PositiveFloat = 300.0
    heavy: bool = False
    launch: LaunchOptions = LaunchOptions()

    @model_validator(mode="after")
    def _has_two_sides(self) -> Self:
        if len(self.sides) != 2:
            raise ValueError(f"sides: a case has exactly two, found {len(self.sides)} ({', '.join(self.sides)})")
        return self
