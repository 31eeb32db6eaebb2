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


class Drawn(NamedTuple):
    rows: list[Row]  # in the order in which the trainer takes them
    steps: int  # of the whole run, which may follow from the size of the data
    rates: list[tuple[int, float]]  # steps from all over the run, each with the scheduler's learning rate

    def write(self, path: Path) -> None:
        write_atomic(path, json.dumps(self._asdict() | {"rows": [row._asdict() for row in self.rows]}))

    @classmethod
    def read(cls, path: Path) -> Drawn:
        record = json.loads(path.read_bytes())
        return cls([Row(**row) for row in record["rows"]], record["steps"], list(map(tuple, record["rates"])))
