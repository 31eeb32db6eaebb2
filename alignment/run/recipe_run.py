"""What a run adds when its sides are recipes: their data and settings are compared before they train."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from alignment.case.batches import write_drawn_batches
from alignment.compare.acceptance import no_longer_occurs
from alignment.compare.policy import KnownDivergence, Policy
from alignment.drivers.recipes.copy import OVERRULED
from alignment.dump.model import Dump
from alignment.folders.directory import INPUTS
from alignment.recipes import advice, batches, datasets
from alignment.recipes.check import compare_recipes
from alignment.recipes.effects import EFFECTS
from alignment.recipes.recipe import Recipe
from alignment.recipes.report import Difference
from alignment.recipes.schedules import compare_schedules
from alignment.report.wording import count
from alignment.result import Change, Finding, RoutineNote
from alignment.run.runner import Runner
from alignment.spec.drawn import Drawn

# Keys whose change leaves a part of the user's real run untested.
_GAPS = {
    "model class": "{side} ran {now}, so {was} and PaddleFleet were not tested",
    "packing": "{side}'s packing was turned off, so its choice of the samples that share a row was not tested",
    "no_save_optim": "{side}'s recipe does not save its optimizer, so the resume was tested with no_save_optim: false",
    "fp8": "{side}'s fp8 was turned off",
    "fp8_format": "{side}'s fp8 was turned off",
}


class RecipeRun:
    """With no recipe among the sides, it adds nothing."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._sides = runner, runner.plan.loaded.recipes
        self._recipes = {name: side.recipe for name, side in self._sides.items()}
        self._data: list[Finding] = []
        self._differences: list[Difference] = []
        self.untested: list[str] = []
        self.notes: list[str] = []

    def compare_inputs(self) -> None:
        """Also writes the batches that both sides then train on."""
        if not self._sides:
            return
        train, first = self._runner.plan.case.train, next(iter(self._sides))
        if len(self._sides) > 1:
            self._compare_settings()
        drawn = self._runner.draw("data", {side: {} for side in self._sides})
        shape = train.steps, train.microbatches, train.micro_batch_size
        write_drawn_batches(drawn[0].rows, shape, self._runner.directory / INPUTS / "batches.npz")
        if len(self._sides) > 1:
            self._compare_data(drawn)
        if recipes := self._one_of_each():
            paddle, swift = drawn if self._recipes[first].stack == "paddle" else drawn[::-1]
            known, ranks = {each.name for each in self._differences}, self._runner.plan.case.world_size
            self._differences += compare_schedules(recipes, (paddle, swift), known, ranks)
        if self._data or len(self._sides) == 1:
            self.notes.append(f"both sides trained on {first}'s batches, so that the data hides no other difference")
        else:
            rows = count(_rows_of_both(drawn), "row")
            self.notes.append(RoutineNote(f"the first {rows} have the same tokens and labels on both sides"))

    def _compare_data(self, drawn: Sequence[Drawn]) -> None:
        train, compared = self._runner.plan.case.train, _rows_of_both(drawn)
        files = datasets.compare_files(self._recipes)
        files_differ = files.finding is not None
        self._data = self._compare_rows(drawn, files_differ)
        shuffles = any(side.settings["shuffle"].value for side in self._sides.values())
        if shuffles and (order := [each for each in self._data if each.cause_kind == "order"]):
            keys = {side: advice.IN_ORDER[recipe.stack] for side, recipe in self._recipes.items()}
            in_order = self._compare_rows(self._runner.draw("data_in_order", keys), files_differ)
            for finding in in_order:
                finding.cause = f"with shuffling off, {finding.cause}"
            self._data = [*order, *in_order]
        in_files, unread = files.beyond(0 if self._data else compared)
        if in_files and (in_rows := next((each for each in self._data if each.cause_kind == "dataset"), None)):
            in_rows.cause, in_rows.recipe = f"{in_rows.cause}; {in_files[0].cause}", in_files[0].recipe
        else:
            self._data += in_files
        self.untested += unread
        if compared < (whole := drawn[0].steps * train.microbatches * train.micro_batch_size):
            self.untested.append(f"tokens and labels were compared in the first {compared:,} of {whole:,} rows")

    def _compare_rows(self, drawn: Sequence[Drawn], files_differ: bool) -> list[Finding]:
        train = self._runner.plan.case.train
        limits = [side.settings["max_length"].value for side in self._sides.values()]
        rows = (each.rows[: _rows_of_both(drawn)] for each in drawn)
        a, b = map(batches.SideRows, self._sides, rows, limits)
        return batches.compare_batches(a, b, train.micro_batch_size, train.microbatches, files_differ=files_differ)

    def _compare_settings(self) -> None:
        if not (recipes := self._one_of_each()):
            self.untested.append("both recipes are for one trainer, so their keys were not compared, only their runs")
            return
        case = self._runner.plan.case
        report = compare_recipes(recipes, world_size=case.world_size)
        shared_model = case.model is not None
        self._differences = [each for each in report.findings if not (shared_model and each.name.startswith("config."))]
        if any(each.name == "global_batch_size" for each in self._differences):
            self.notes.append(
                f"the batch sizes are those of {count(case.world_size or 1, 'rank')}; if you train on another number, "
                "give it with --set world_size=N"
            )
        if unknown := [name for name in report.open if name not in EFFECTS and name != "template"]:
            self.untested.append(
                f"align does not know these keys, so they were tested only by the steps that ran: {', '.join(unknown)}"
            )

    def _one_of_each(self) -> tuple[Recipe, Recipe] | None:
        by_stack = {recipe.stack: recipe for recipe in self._recipes.values()}
        return (by_stack["paddle"], by_stack["swift"]) if len(by_stack) == 2 else None

    def learn(self, changes: Mapping[str, Sequence[Change]]) -> None:
        """What each side's run changed in its recipe."""
        for side, recipe in self._recipes.items():
            settled = {each.key: each.now for each in changes[side] if each.reason == OVERRULED}
            self._differences = [d for d in self._differences if not advice.is_overruled(d, recipe.stack, settled)]
            self.untested += _gaps(side, changes[side])
        if self._sides:
            self.untested.append("the models got padding as tokens without labels, so no padding mask was tested")

    def apart(self, policy: Policy) -> tuple[Policy, list[KnownDivergence]]:
        """The policy for tensors, and the `known` entries that are about the data or the recipes."""
        own = [each for each in policy.known if each.name == batches.NAME or each.name.startswith(advice.PREFIX)]
        own = own if self._sides else []
        return dataclasses.replace(policy, known=[each for each in policy.known if each not in own]), own

    def findings(self, of_the_run: Sequence[Finding]) -> list[Finding]:
        """Those about the data and the recipes. The run's own get the keys that they follow from."""
        return [*self._data, *advice.advise([*self._data, *of_the_run], self._differences, self._recipes)]

    def after_an_error(self) -> list[Finding]:
        """Those that the case does not accept. One of them may be why a side cannot run."""
        found = self.findings([])
        return [each for each in sort_known(found, self._runner.plan.case.known)[0] if each in found]

    def name_keys(self, findings: Sequence[Finding]) -> None:
        self.findings([each for each in findings if each.cause_kind != "recipe" and each not in self._data])


def _rows_of_both(drawn: Sequence[Drawn]) -> int:
    return min(len(each.rows) for each in drawn)


def _gaps(side: str, changes: Sequence[Change]) -> Iterator[str]:
    yield from (_GAPS[each.key].format(side=side, **dict(each)) for each in changes if each.key in _GAPS)
    if sizes := [f"{c.key} {c.was}" for c in changes if c.key.endswith("parallel_size") and float(c.was or 0) > 1]:
        yield f"{side} ran without its {', '.join(sizes)}"


def changes_in(dumps: Sequence[Dump]) -> list[Change]:
    """Those of a side's runs in its own precision and in float64, each once."""
    found = {(each["key"], repr(each["now"])): each for dump in dumps for each in dump.info.get("changes", ())}
    return [Change(**each) for each in found.values()]


def sort_known(findings: Sequence[Finding], known: Sequence[KnownDivergence]) -> tuple[list[Finding], list[Finding]]:
    """The findings that fail, and those that an entry accepts. An entry that accepts none fails too.

    Without a `text`, an entry accepts only one finding, so that a second difference cannot hide behind the first.
    """
    failing, accepted, unused = [], [], list(known)
    for finding in findings:
        free = [*(each for each in known if each.text), *unused]
        if entry := next((each for each in free if _accepts(each, finding)), None):
            unused = [each for each in unused if each is not entry]
            accepted.append(finding.model_copy(update={"accepted": entry.reason}))
        else:
            failing.append(finding)
    return [*failing, *map(no_longer_occurs, unused)], accepted


def _accepts(entry: KnownDivergence, finding: Finding) -> bool:
    """These findings have no size, so an entry with a bound does not accept them."""
    return entry.names(finding, finding) and not entry.objection(finding)
