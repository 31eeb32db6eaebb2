"""The case file. docs/cases.md describes each key."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from alignment.case.launch_options import LaunchOptions, Value, VariableName
from alignment.compare.policy import KnownDivergence, Waiver
from alignment.spec.job import Parallel, Recipe
from alignment.validation import Strict

Precision = Literal["lifted", "float32", "bfloat16"]
BackendName = Literal["megatron", "transformers", "paddle", "paddleformers", "paddlefleet"]
SideName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]*$", max_length=40)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def _word(value: object) -> object:
    """YAML does not read an unquoted number or `false` in a command as a string."""
    return str(value).lower() if isinstance(value, int | float) else value


def _without_null_dp(value: object) -> object:
    return {key: each for key, each in value.items() if (key, each) != ("dp", None)} if type(value) is dict else value


class Data(Strict):
    path: str | None = None
    seed: NonNegativeInt = 0
    length: Annotated[int, Field(ge=4)] = 57


class Side(Strict):
    backend: BackendName | None = None
    command: Annotated[list[Annotated[str, BeforeValidator(_word)]], Field(min_length=1)] | None = None
    recipe: str | None = None  # a file for `megatron sft` or `paddleformers-cli train`
    python: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    parallel: Annotated[Parallel, BeforeValidator(_without_null_dp)] = Parallel()
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}
    options: dict[str, Any] = {}
    env: dict[VariableName, Value] = {}
    patch: str | None = None
    optimizer: Literal["reference", "paddle"] | None = None  # for a Paddle backend. None: the reference
    use_accuracy_compatible: bool | None = None
    deterministic_mode: bool | None = None

    @model_validator(mode="after")
    def _a_command_stands_alone(self) -> Self:
        if self.command is None:
            return self
        if unused := [key for key in ("backend", "patch", "train", "optimizer") if getattr(self, key)]:
            raise ValueError(f"{unused[0]} has no effect on a side that is a command")
        if self.parallel != Parallel():
            raise ValueError("parallel has no effect on a side that is a command, which starts its own ranks")
        return self

    @model_validator(mode="after")
    def _a_recipe_stands_alone(self) -> Self:
        only_resumes = self.train.keys() == {"resume_after"}
        others = ("backend", "command", "model", *["train"] * (not only_resumes), "optimizer", "parallel")
        if self.recipe and (unused := [key for key in others if key in self.model_fields_set]):
            raise ValueError(f"{unused[0]} has no effect on a side that is a recipe; `options` override its keys")
        return self


class Capture(Strict):
    steps: tuple[PositiveInt, ...] | Literal["all"] | None = None  # None: the first three and the last
    include: Patterns = ("*",)
    exclude: Patterns = ()


class Case(Strict):
    description: str = ""
    model: dict[str, Any] | None = None  # None: the sides are commands or recipes, which bring their own
    data: Data = Data()
    train: Recipe = Recipe()
    precision: Precision = "lifted"
    sides: dict[SideName, Side]
    world_size: PositiveInt | None = None  # the ranks that the recipes are written for
    capture: Capture = Capture()
    use_accuracy_compatible: bool = True
    deterministic_mode: bool = True
    prove_determinism: bool = False
    waive: tuple[Waiver, ...] = ()
    known: tuple[KnownDivergence, ...] = ()
    timeout: PositiveFloat = 300.0
    heavy: bool = False
    needs_baseline: bool = True  # False: until one is frozen, the sides are compared only with each other
    launch: LaunchOptions = LaunchOptions()

    @model_validator(mode="after")
    def _has_two_sides(self) -> Self:
        if len(self.sides) != 2:
            raise ValueError(f"sides: a case has exactly two, found {len(self.sides)} ({', '.join(self.sides)})")
        return self
