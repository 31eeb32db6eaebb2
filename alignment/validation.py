"""Strict models for what users write, and their errors in plain words."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, create_model, field_validator

from alignment.errors import AlignError, did_you_mean

M = TypeVar("M")


class Strict(BaseModel):
    """A dataclass among its fields is held to the same rules."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        _refuse_switches(cls.model_fields[info.field_name or ""].annotation, value)
        return value


class _SwitchError(ValueError):
    def __init__(self, path: str, value: bool) -> None:
        super().__init__(f"expected a number, found {str(value).lower()}")
        self.path = path


def _refuse_switches(annotation: Any, value: Any, path: str = "") -> None:
    """YAML reads `on` and `yes` as true, which pydantic would take for 1."""
    if isinstance(value, bool) and annotation in (int, float):
        raise _SwitchError(path, value)
    if dataclasses.is_dataclass(annotation) and isinstance(value, dict):
        for name, inner in typing.get_type_hints(annotation).items():
            _refuse_switches(inner, value.get(name), f".{name}")


def _keys_at(annotation: Any, path: Sequence[int | str]) -> Iterator[str]:
    """The keys that are allowed at `path` inside a value of this type."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {name: field.annotation for name, field in annotation.model_fields.items()}
    elif isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        fields = typing.get_type_hints(annotation)
    else:
        is_container = typing.get_origin(annotation) in (dict, list, tuple)
        for argument in typing.get_args(annotation):
            yield from _keys_at(argument, path[is_container:])
        return
    yield from _keys_at(fields.get(str(path[0])), path[1:]) if path else fields


@functools.cache
def _holder(model: Any) -> type[BaseModel]:
    return create_model(model.__name__, __base__=Strict, held=(model, ...))


def validate(model: type[M], data: Any, where: object, prefix: str = "") -> M:
    """`data` as a `model`, or an error that names `where` and each offending key by its dotted path."""
    try:
        if issubclass(model, BaseModel):
            return model.model_validate(data)
        return vars(_holder(model).model_validate({"held": data}))["held"]  # type: ignore[arg-type]
    except ValidationError as error:
        problems = []
        for item in error.errors():
            path = item["loc"][not issubclass(model, BaseModel) :]
            key = prefix + ".".join(map(str, path))
            if item["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                problems.append(f"unknown key {key}{did_you_mean(str(path[-1]), _keys_at(model, path[:-1]))}")
            elif item["type"] == "missing":
                problems.append(f"missing key {key}")
            elif item["type"] == "value_error":
                cause = item["ctx"]["error"]
                problems.append(f"{key.rstrip('.')}{getattr(cause, 'path', '')}: {cause}".removeprefix(": "))
            else:
                problems.append(f"{key}: {item['msg']}, found {item['input']!r:.80}")
        raise AlignError(f"{where}: " + "\n  ".join(problems)) from None
