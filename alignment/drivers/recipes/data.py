"""Writing out a recipe's own batches, and reading in the batches that both sides share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from alignment.drivers.progress import steps
from alignment.errors import AlignError
from alignment.spec.drawn import Drawn, Row
from alignment.spec.job import Batch, Job

_BROKEN = "\ufffd"
_MOST_TOKENS_A_CHARACTER = 4
_RATES = 1000
_MOST_ROWS, _MOST_TOKENS = 256, 100_000  # unless the steps that train need more


class Enough(BaseException):
    """Ends the library's loop after the last wanted step. Its number of steps and its schedule stay unchanged."""


def pieces(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[str]:
    """Each token's text. A character that takes several tokens belongs to the last of them."""
    texts, start = [], 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[start:end])
        whole = not text.endswith(_BROKEN) or end - start >= _MOST_TOKENS_A_CHARACTER or end == len(tokens)
        texts.append(text if whole else "")
        start = end if whole else start
    return texts


def draw(job: Job, rows: Iterable[Row], all_steps: int, rate_after: Callable[[int], float]) -> None:
    """Write the rows of the run's first steps and a sample of its learning rates, and end the run.

    There are rows for more steps than will train, because a difference may show only in some samples.
    """
    a_step, rows = job.recipe.microbatches * job.recipe.micro_batch_size, iter(rows)
    wanted = job.recipe.steps * a_step
    if all_steps < job.recipe.steps:
        raise AlignError(f"its whole run has {all_steps} steps; lower train.steps, or give it more data")
    if len(taken := list(itertools.islice(rows, wanted))) < wanted:
        raise AlignError(f"its data gives {len(taken)} rows, and {job.recipe.steps} steps need {wanted}")
    while len(taken) + a_step <= min(all_steps * a_step, _MOST_ROWS) and _tokens(taken) < _MOST_TOKENS:
        if len(more := list(itertools.islice(rows, a_step))) < a_step:
            break
        taken += more
    done = sorted({*range(0, all_steps, max(1, all_steps // _RATES)), all_steps - 1})
    Drawn(taken, all_steps, [(each + 1, float(rate_after(each))) for each in done]).write(Path(job.draw_to))
    raise Enough


def _tokens(rows: Iterable[Row]) -> int:
    return sum(len(row.tokens) for row in rows)


def shared(job: Job, rank: int = 0, ranks: int = 1, multiple: int = 1) -> Iterator[Batch]:
    """This data-parallel rank's microbatches. They are padded already, so that no collator pads them."""
    for step in steps(job):
        yield from job.padded_batches(step, math.lcm(job.recipe.pad_multiple or 1, multiple))[rank::ranks]
