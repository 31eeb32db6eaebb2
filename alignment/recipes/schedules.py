"""What only the trainers know of a whole run: how many steps its epochs have, and each step's learning rate."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from alignment.recipes.advice import SCHEDULE
from alignment.recipes.check import compare_recipes
from alignment.recipes.recipe import Recipe, Value
from alignment.recipes.report import Difference
from alignment.spec.drawn import Drawn

_LENGTH = {"steps", "epochs", "global_batch_size"}
_SAME_RATE = 1e-9  # of the highest one. Both schedulers compute in float64


def compare_schedules(
    recipes: tuple[Recipe, Recipe], drawn: tuple[Drawn, Drawn], known: Collection[str], world_size: int | None
) -> Iterator[Difference]:
    """Paddle's come first. A difference that follows from one of the `known` settings is left out."""
    paddle, swift = drawn
    if _LENGTH.intersection(known):
        return
    if paddle.steps != swift.steps:
        values = {"paddle": Value(paddle.steps, "num_train_epochs"), "swift": Value(swift.steps, "num_train_epochs")}
        effect = "one run has fewer steps, and so a shorter schedule"
        yield Difference(min(paddle.steps, swift.steps) + 1, "load", "total_steps", effect, values)
        return
    in_steps = (
        recipes[0].with_keys({"max_steps": paddle.steps}),
        recipes[1].with_keys({"train_iters": swift.steps, "num_train_epochs": None}),
    )
    found = [each for each in compare_recipes(in_steps, world_size=world_size).findings if each.name in SCHEDULE]
    yield from (each for each in found if each.name not in known)
    if not found and (difference := _first_unequal_rate(paddle, swift)):
        yield difference


def _first_unequal_rate(paddle: Drawn, swift: Drawn) -> Difference | None:
    limit = _SAME_RATE * max(rate for _, rate in swift.rates)
    for (step, ours), (_, theirs) in zip(paddle.rates, swift.rates, strict=True):
        if not math.isclose(ours, theirs, rel_tol=0, abs_tol=limit):
            values = {"paddle": Value(f"{ours:.9g}", ""), "swift": Value(f"{theirs:.9g}", "")}
            return Difference(step, "update", "learning_rates", "the schedulers give other rates at this step", values)
    return None
