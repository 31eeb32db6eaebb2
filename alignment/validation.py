"""Strict models for what users write, and their errors in plain words."""

from __future__ import annotations

import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from alignment.errors import AlignError, did_you_mean

M = TypeVar("M", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `on` and `yes` as true, which pydantic would take for 1."""
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation in (int, float):
            raise ValueError(f"expected a number, found {str(value).lower()}")
        return value


def _field_names(annotation: Any) -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from _field_names(field.annotation)
    for argument in typing.get_args(annotation):
        yield from _field_names(argument)


def validate(model: type[M], data: Any, where: object, prefix: str = "") -> M:
    """`data` as a `model`, or an error that names `where` and each offending key by its dotted path."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = []
        for item in error.errors():
            key = prefix + ".".join(map(str, item["loc"]))
            if item["type"] == "extra_forbidden":
                problems.append(f"unknown key {key}{did_you_mean(str(item['loc'][-1]), _field_names(model))}")
            elif item["type"] == "missing":
                problems.append(f"missing key {key}")
            elif item["type"] == "value_error":
                problems.append(f"{key.rstrip('.')}: {item['ctx']['error']}".removeprefix(": "))
            else:
                problems.append(f"{key}: {item['msg']}, found {item['input']!r:.80}")
        raise AlignError(f"{where}: " + "\n  ".join(problems)) from None
