"""The one set of batches that both sides read."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from alignment.case.schema import Data
from alignment.case.seeded import seeded_bits
from alignment.case.text import Sample, text_samples
from alignment.errors import AlignError
from alignment.files import write_atomic
from alignment.spec.drawn import Row
from alignment.spec.job import IGNORED_LABEL


def _seeded_samples(data: Data, vocab: int, rows: int) -> Iterator[Sample]:
    """The first row of each microbatch has the full length and the others are shorter. Each has a masked prompt."""
    for number in itertools.count():
        shorter, prompt, *tokens = seeded_bits(data.length + 3, data.seed, number).tolist()
        length = data.length - (0 if number % rows == 0 else 1 + shorter % (data.length // 2))
        masked = 2 + prompt % max(1, length // 3)
        yield Sample([token % vocab for token in tokens[: length + 1]], [i >= masked for i in range(length + 1)])


def write_batches(data: Data, shape: tuple[int, int, int], vocab: int, tokenizer: Path | None, path: Path) -> None:
    """Write `shape` = (steps, microbatches, rows). Fewer steps are a prefix of more; a short file repeats."""
    rows = shape[-1]
    if data.path:
        samples: Iterator[Sample] = itertools.cycle(text_samples(Path(data.path), tokenizer, data.length))
    else:
        samples = _seeded_samples(data, vocab, rows)

    def shifted(sample: Sample) -> tuple[Sequence[int], Sequence[int]]:
        tokens, trained = sample
        if max(tokens) >= vocab:
            raise AlignError(f"{data.path}: token {max(tokens)} is outside the model's vocabulary of {vocab}")
        return tokens[:-1], np.where(trained[1:], tokens[1:], IGNORED_LABEL).tolist()

    _write(map(shifted, samples), shape, path)


def write_drawn_batches(rows: Sequence[Row], shape: tuple[int, int, int], path: Path) -> None:
    """From the rows that a recipe's own data gave."""
    _write(((row.tokens, row.labels) for row in rows), shape, path)


def _write(samples: Iterator[tuple[Sequence[int], Sequence[int]]], shape: tuple[int, int, int], path: Path) -> None:
    steps, microbatches, rows = shape
    arrays = {}
    for step in range(1, steps + 1):
        taken = list(itertools.islice(samples, microbatches * rows))
        lengths = np.array([len(tokens) for tokens, _ in taken])
        ids = np.zeros((len(taken), lengths.max()), np.int64)
        labels = np.full_like(ids, IGNORED_LABEL)
        for row, sample in enumerate(taken):
            ids[row, : lengths[row]], labels[row, : lengths[row]] = sample
        for name, array in (("input_ids", ids), ("labels", labels), ("lengths", lengths)):
            arrays[f"{name}/{step}"] = array.reshape(microbatches, rows, *array.shape[1:])
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    write_atomic(path, buffer.getvalue())
