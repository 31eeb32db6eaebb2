"""Reading text as people save it, and writing files that are either whole or absent."""

from __future__ import annotations

import codecs
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from alignment.errors import AlignError

MAX_DOCUMENT_BYTES = 256 << 20
MAX_NESTING = 64

_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(head: bytes) -> str:
    """The codec for a file that starts with `head`. It drops a byte-order mark."""
    return next((codec for mark, codec in _MARKS if head.startswith(mark)), "utf-8-sig")


def strip_colour(text: str) -> str:
    return _TERMINAL_CODE.sub("", text) if "\x1b" in text else text


def encodable(text: object) -> str:
    """A path need not be UTF-8, and JSON must be."""
    return str(text).encode(errors="replace").decode()


def read_text(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """A whole document, without byte-order mark or colour codes, and with Unix line ends."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise AlignError(f"{path}: larger than the limit of {limit:,} bytes")
            data = file.read()
        text = data.decode(encoding_of(data))
    except OSError as error:
        raise AlignError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise AlignError(f"{path}: byte {error.start} is not valid {error.encoding}; save the file as UTF-8") from None
    return strip_colour(text).replace("\r\n", "\n").replace("\r", "\n")


def check_nesting(value: Any, where: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise AlignError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels")


def parse_json(text: str, where: object) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise AlignError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise AlignError(f"{where}: not valid JSON: {error}") from None
    check_nesting(value, where)
    return value


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise AlignError(f"{path}: expected a JSON object, found {type(value).__name__}")
    return value


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step: a kill or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise AlignError(f"{path}: cannot write: {error.strerror}") from None
