"""The batches that a recipe's own tokenizer, template and collator gave."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from alignment.files import write_atomic


class Row(NamedTuple):
    tokens: list[int]  # without the padding
    labels: list[int]  # shifted: the token that follows, or IGNORED_LABEL
    positions: list[int]
    texts: list[str]  # of each token
    padding: list[int]  # both libraries pad on the right


def write_rows(path: Path, microbatches: list[list[Row]]) -> None:
    record = {"microbatches": [[row._asdict() for row in rows] for rows in microbatches]}
    write_atomic(path, json.dumps(record))


def read_rows(path: Path) -> list[list[Row]]:
    return [[Row(**row) for row in rows] for rows in json.loads(path.read_bytes())["microbatches"]]
