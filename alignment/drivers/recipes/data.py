"""A recipe's own batches on their way out, and the shared ones on their way in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from alignment.drivers.progress import steps
from alignment.errors import AlignError
from alignment.spec.drawn import Row, write_rows
from alignment.spec.job import Batch, Job

_BROKEN = "\ufffd"
_MOST_TOKENS_A_CHARACTER = 4


class Enough(BaseException):
    """Ends the library's loop after the last step that is wanted. Its own length stays, and so does its schedule."""


def pieces(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[str]:
    """Each token's text. A character that takes several tokens belongs to the last of them."""
    texts, start = [], 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[start:end])
        whole = not text.endswith(_BROKEN) or end - start >= _MOST_TOKENS_A_CHARACTER or end == len(tokens)
        texts.append(text if whole else "")
        start = end if whole else start
    return texts


def draw(job: Job, microbatches: Iterable[list[Row]]) -> None:
    """Write the rows of the run's first steps, and end the run."""
    wanted = job.recipe.steps * job.recipe.microbatches * job.recipe.micro_batch_size
    drawn: list[list[Row]] = []
    for rows in microbatches:
        drawn.append(rows)
        if sum(map(len, drawn)) >= wanted:
            write_rows(Path(job.draw_to), drawn)
            raise Enough
    raise AlignError(f"its data gives {sum(map(len, drawn))} rows, and {job.recipe.steps} steps need {wanted}")


def shared(job: Job, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
    """This data-parallel rank's microbatches. They are padded already, so that no collator pads them."""
    for step in steps(job):
        yield from job.step_batches(step, job.recipe.pad_multiple or 1)[rank::ranks]
