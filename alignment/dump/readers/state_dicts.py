"""The tensors in what a pickle built: torch's, Paddle's and numpy's, in dicts and lists of any depth."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from alignment.dump.dtypes import DTYPES
from alignment.dump.model import ArrayStorage, FileStorage, Shape, Storage, Tensor, parse_shape, parse_sizes
from alignment.dump.readers.loose import LONE_NAME, Entry, Opaque, array_key, element_of, stored_opaque, stored_tensor
from alignment.dump.readers.pickles import Built, Span
from alignment.errors import AlignError
from alignment.files import MAX_NESTING

MAX_ENTRIES = 2_000_000  # a small pickle can refer to one list many times over
_MAX_REPEATED_ELEMENTS = 1 << 32  # of a view that repeats its elements, as `expand` makes
_PADDLE_NAMES, _PADDLE_SLICES = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
_TORCH_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_TORCH_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_NUMPY = "numpy._core.multiarray"


@dataclass
class TorchStorage:
    dtype: str
    span: Span | None = None  # in the older format, the bytes come after the pickle


def torch_element(dtype: str) -> np.dtype:
    if dtype in DTYPES:
        return DTYPES[dtype].storage
    wide = {"complex32": "<u4", "complex64": "<c8", "complex128": "<c16", "qint32": "<i4", "bits16": "<u2"}
    return np.dtype(wide.get(dtype, "u1"))


class Strided:
    """A view of elements in a file."""

    def __init__(self, path: Path, offset: int, dtype: np.dtype, shape: Shape, strides: Shape) -> None:
        self._path, self._offset, self._dtype, self._shape, self._strides = path, offset, dtype, shape, strides

    def read(self, start: int, stop: int) -> np.ndarray:
        strides = [stride * self._dtype.itemsize for stride in self._strides]
        view = np.ndarray(self._shape, self._dtype, np.memmap(self._path, "u1", "r"), self._offset, strides)
        return view.flat[start:stop].astype(self._dtype.newbyteorder("<"), copy=False)


def _strides(shape: Shape, *, fortran: bool = False) -> Shape:
    return tuple(math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape)))


def _view(span: Span, start: int, dtype: np.dtype, shape: Shape, strides: Shape) -> Storage:
    if not math.prod(shape):
        return ArrayStorage(np.empty(0, dtype))
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (start + extent) * dtype.itemsize > span.size or math.prod(shape) > max(extent, _MAX_REPEATED_ELEMENTS):
        raise ValueError(f"a tensor of shape {list(shape)} does not fit its {span.size:,} bytes")
    offset = span.offset + start * dtype.itemsize
    plain = all(size == 1 or a == b for size, a, b in zip(shape, strides, _strides(shape), strict=True))
    if plain and dtype.byteorder != ">":
        return FileStorage(span.path, offset, dtype)
    return Strided(span.path, offset, dtype, shape, strides)


def entries_of(content: Any, path: Path) -> list[Entry]:
    paddle = path.suffix.startswith(".pd") or (isinstance(content, dict) and _PADDLE_NAMES in content)
    try:
        return list(_Walk(paddle).entries(content, "", 0))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise AlignError(f"{path}: corrupted, or not a file of tensors: {error!s:.120}") from None


def array_parts(array: Built) -> tuple[Any, Any, Any, Any] | None:
    """The shape, dtype, Fortran flag and data of a pickled numpy array or scalar."""
    if array.origin == f"{_NUMPY}._reconstruct":
        return tuple(array.state[-4:])
    if array.origin == f"{_NUMPY}.scalar":
        return (), array.args[0], False, array.args[1]
    if array.origin == "numpy._core.numeric._frombuffer" and len(array.args) == 4:
        data, dtype, shape, order = array.args
        return shape, dtype, order == "F", data
    return None


class _Walk:
    def __init__(self, paddle: bool) -> None:
        self._paddle = paddle  # which saves bfloat16 as uint16, and loads uint16 as bfloat16
        self._visits = 0

    def _visit(self, depth: int) -> None:
        self._visits += 1
        if depth > MAX_NESTING or self._visits > MAX_ENTRIES:
            raise ValueError(f"it exceeds the limit of {MAX_NESTING} levels or {MAX_ENTRIES:,} entries")

    def entries(self, value: Any, path: str, depth: int) -> Iterator[Entry]:
        self._visit(depth)
        name = (path or LONE_NAME).encode(errors="replace").decode()
        if isinstance(value, Built):
            yield from self._built(value, path, name, depth)
        elif isinstance(value, dict | list | tuple) and not isinstance(value, Span):
            if not isinstance(value, dict) and (numbers := _numbers(value)) is not None:
                yield Tensor.of(array_key(name), numbers, native=name)
                return
            for key, item in self._items(value):
                yield from self.entries(item, f"{path}/{key}" if path else str(key), depth + 1)
        elif (numbers := _numbers([value])) is not None:
            yield Tensor.of(array_key(name), numbers.reshape(()), native=name)
        else:
            yield self._opaque(name, "text" if isinstance(value, str) else _describe_type(value), value)

    def _items(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> list[tuple[Any, Any]]:
        if not isinstance(value, dict):
            return list(enumerate(value))
        # Paddle's own names for its parameters, and how it cut those over 1 GB into slices, which are compared as such.
        return [(key, item) for key, item in value.items() if key not in (_PADDLE_NAMES, _PADDLE_SLICES)]

    def _built(self, value: Built, path: str, name: str, depth: int) -> Iterator[Entry]:
        origin, args = value.origin, value.args
        if origin in _TORCH_TENSORS:
            yield _torch_tensor(name, value)
        elif origin in _TORCH_PARAMETERS or origin == "torch.Size":
            yield from self.entries(args[0], path, depth + 1)
            yield from self._attributes(args[3] if len(args) > 3 else None, name, depth)
        elif origin == "torch._tensor._rebuild_from_type_v2" and args[0].origin in _TORCH_TENSORS:  # it has attributes
            yield _torch_tensor(name, args[0](*args[2]))
            yield from self._attributes(args[3], name, depth)
        elif origin in ("builtins.tuple", "builtins.eval"):  # how Paddle wraps a tensor outside a state dict
            self._paddle = True
            yield from self.entries(args[0][1] if origin == "builtins.tuple" else args[1]["data"], path, depth + 1)
        elif parts := array_parts(value):
            yield self._array(name, *parts)
        else:
            yield self._opaque(name, f"an object that refers to {origin}", value)

    def _attributes(self, state: Any, name: str, depth: int) -> Iterator[Entry]:
        """What is attached to a tensor, such as Megatron's `main_grad`. Flags such as `partition_dim` are not data."""
        for attributes in state if isinstance(state, tuple) else (state,):  # its dict, and its slots
            if not isinstance(attributes, dict | None):
                yield from self.entries(attributes, f"{name}/state", depth + 1)
                continue
            for key, value in (attributes or {}).items():
                if not isinstance(value, int | str | type | None):
                    yield from self.entries(value, f"{name}/{key}", depth + 1)

    def _array(self, name: str, sizes: Any, described: Built, fortran: bool, data: Any) -> Entry:
        code, order = described.args[0], described.state[1]
        if isinstance(code, type) and issubclass(code, Built) and code.origin == "ml_dtypes.bfloat16":
            code = "V2"
        elif not isinstance(code, str) or not re.fullmatch(r"[biufcSU][1-9][0-9]{0,5}", code):
            return self._opaque(name, "an array of objects or records", [sizes, described, fortran, data])
        shape = parse_shape(list(sizes))
        dtype, element = element_of(np.dtype(code).newbyteorder(">" if order == ">" else "<"))
        storage: Storage
        if isinstance(data, Span):
            storage = _view(data, 0, element, shape, _strides(shape, fortran=fortran))
        else:
            data = b"" if isinstance(data, Built) and not data.args else data  # protocol 2's empty bytes
            flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, element)
            array = flat.reshape(shape, order="F" if fortran else "C")
            storage = ArrayStorage(array.astype(element.newbyteorder("<"), copy=False))
        if dtype is None:
            return stored_opaque(name, element, shape, storage, math.prod(shape))
        return stored_tensor(name, "bfloat16" if dtype == "uint16" and self._paddle else dtype, shape, storage)

    def _opaque(self, name: str, what: str, value: Any) -> Opaque:
        state = xxhash.xxh3_128()
        if not self._describe(value, state, 0):
            return Opaque(name, f"{what}, with tensors or a NaN inside", None)
        return Opaque(name, what, state.hexdigest)

    def _describe(self, value: Any, state: xxhash.xxh3_128, depth: int) -> bool:
        """Hash a plain value or object. False if it holds tensors, refers to itself or is too deep."""
        if depth >= MAX_NESTING or isinstance(value, Span | TorchStorage) or value != value:
            return False
        self._visit(depth)
        if isinstance(value, Built):
            if value.origin == f"{_NUMPY}._reconstruct" and isinstance(value.state[-1], bytes):
                return False
            value = [value.origin, value.args, value.state, value.entries]
        elif isinstance(value, dict | set | frozenset):
            value = list(value.items()) if isinstance(value, dict) else sorted(value, key=repr)
        if not isinstance(value, list | tuple):
            state.update(ascii(getattr(value, "origin", value)).encode() + b",")
            return True
        state.update(b"[%d" % len(value))
        return all(self._describe(item, state, depth + 1) for item in value)


def _describe_type(value: Any) -> str:
    return "None" if value is None else getattr(value, "origin", f"of the type {type(value).__name__}")


def _numbers(values: list[Any] | tuple[Any, ...]) -> np.ndarray | None:
    if values and all(type(value) in (bool, int, float) for value in values):
        array = np.asarray(values)
        return array if array.dtype.name in DTYPES else None
    return None


def _torch_tensor(name: str, call: Built) -> Entry:
    storage, start, sizes, strides, *rest = call.args
    dtype = rest[2].origin.removeprefix("torch.") if call.origin.endswith("v3") else storage.dtype
    if isinstance(flags := rest[-1] if len(rest) > 2 else None, dict) and any(flags.values()):
        return Opaque(name, "a negated or conjugated view", None)
    shape, (start, *strides) = parse_shape(list(sizes)), parse_sizes([start, *strides])
    view = _view(storage.span, start, torch_element(dtype), shape, tuple(strides))
    if dtype not in DTYPES:
        return stored_opaque(name, dtype, shape, view, math.prod(shape))
    return stored_tensor(name, dtype, shape, view)
