"""The scalars of a TensorBoard event file: checksummed records that each hold a protocol buffer.

TensorBoard's own loader is not used, because it stops without an error at a record that is cut off or damaged.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from alignment.dump.readers.formats import LOSSES
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import INEXACT, BadRecord, Series, as_step
from alignment.errors import AlignError

# Field numbers of the messages Event, Summary, Summary.Value and TensorProto.
_STEP, _SUMMARY = 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_LAYOUTS = {1: "<f", 2: "<d"}  # by TensorProto's dtype


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def recognise(head: bytes) -> bool:
    return head[8:12] == _checksum(head[:8])


def _records(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    with path.open("rb") as file:
        while head := file.read(12):
            length = int.from_bytes(head[:8], "little")
            if len(head) == 12 and not recognise(head):
                raise BadRecord("corrupted: a record's length does not match its checksum")
            if (size := size - length - 16) < 0:
                raise BadRecord("truncated: it ends inside a record")
            data = file.read(length)
            if file.read(4) != _checksum(data):
                raise BadRecord("corrupted: a record does not match its checksum")
            yield data


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) & 0x80 and shift < 63:
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer or its bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        if key & 7 == 0:
            value, at = _varint(data, at)
            yield key >> 3, value
        else:
            length, at = _varint(data, at) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], at)
            yield key >> 3, data[at : at + length]
            at += length


def _scalar(value: dict[int, Any]) -> float | None:
    if _SIMPLE_VALUE in value:
        return float(struct.unpack("<f", value[_SIMPLE_VALUE])[0])
    tensor = dict(_fields(value.get(_TENSOR, b"")))
    layout = _LAYOUTS.get(tensor.get(_DTYPE, 0))
    data = tensor.get(_CONTENT) or tensor.get(_FLOATS) or tensor.get(_DOUBLES) or b""
    return float(struct.unpack(layout, data)[0]) if layout and len(data) == struct.calcsize(layout) else None


@LOSSES.format("TensorBoard events", rank=10, recognise=lambda head: recognise(head.raw))
def read(path: Path, options: ReadOptions) -> Series:
    series = Series(path, "TensorBoard events", options)
    others = set()
    try:
        for record in _records(path):
            event = dict(_fields(record))
            for _, entry in _fields(event.get(_SUMMARY, b"")):
                value = dict(_fields(entry))
                tag = value.get(_TAG, b"").decode(errors="replace")
                if (number := _scalar(value)) is None:
                    others.add(tag)
                elif series.wants(tag):
                    series.add(as_step(event.get(_STEP, 0)), tag, number, INEXACT)
                else:
                    series.check(event.get(_STEP, 0), tag, number)
    except BadRecord as error:
        raise AlignError(f"{path}: {error}") from None
    except (AttributeError, IndexError, KeyError, TypeError, struct.error):
        raise AlignError(f"{path}: holds a record that is not a TensorBoard event") from None
    if others:  # trainers write each of their hundreds of settings as a text
        series.other_fields.append(f"texts, histograms and images ({len(others):,})")
    return series
