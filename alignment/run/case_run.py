"""One run of a case, from its plan to its saved result."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from alignment.baseline.store import Store
from alignment.case.load import LoadedCase
from alignment.case.plan import Plan, make_plan
from alignment.compare.coverage import parameter_gaps, row_gaps, scalar_notes, stand_ins, training_gaps
from alignment.compare.diff import native_names
from alignment.compare.policy import Policy
from alignment.compare.verdict import decide
from alignment.dump.model import Dump
from alignment.errors import AlignError
from alignment.folders.directory import DEFAULT_ROOT, INPUTS, run_directory, working_folder
from alignment.launch.pins.state import gate_state
from alignment.launch.prepare import LaunchChoices
from alignment.report.run_page import write_run_report
from alignment.report.wording import layout_words
from alignment.result import REPORT_FILE, Check, Command, Gate, Result, RoutineNote, Side
from alignment.run.against_baseline import Standing, stand_against_baseline
from alignment.run.against_checkpoint import blame_by_checkpoint
from alignment.run.artifacts import TRACE_FILE
from alignment.run.claims import precision_notes, require_claims, where_it_ran
from alignment.run.coverage import recipe_gaps
from alignment.run.determinism import prove_determinism
from alignment.run.diagnosis import Diagnostician
from alignment.run.progress import Progress
from alignment.run.recipe_run import RecipeRun, changes_in, sort_known
from alignment.run.runner import Request, Runner
from alignment.spec.backends import BACKENDS

Dumps = dict[str, Dump]  # by side

SIDES_AGREE = "sides_agree"
_NO_BASELINE = "the sides were compared only with each other, and with no baseline"


@dataclass(frozen=True)
class RunOptions:
    gate: Gate = "rounding"
    out: Path | None = None
    root: Path = DEFAULT_ROOT
    baseline: bool = True
    fresh: bool = False
    freezing: bool = False
    launch: LaunchChoices = field(default_factory=LaunchChoices)
    flags: tuple[str, ...] = ()  # for the rerun line: those that choose something which is not among these options


@dataclass
class Outcome:
    result: Result
    plan: Plan | None = None
    own: dict[str, Dump] = field(
        default_factory=dict
    )  # each side's free run in the case's precision, as it was captured
    lifted: dict[str, Dump] = field(default_factory=dict)


def _rerun_flags(loaded: LoadedCase, options: RunOptions) -> list[str]:
    """The flags that give this run again, whether a command or pytest asked for it. They may hold secrets."""
    flags = [word for override in loaded.overrides for word in ("--set", override)]
    flags += ["--gate", options.gate] * (options.gate != "rounding")
    flags += ["--no-baseline"] * (not options.baseline and not loaded.pair)
    flags += ["--backend", loaded.backend] if loaded.backend else []
    return [*flags, *options.flags, *options.launch.arguments()]


def run_case(loaded: LoadedCase, options: RunOptions) -> Outcome:
    with recorded(loaded, options, "run", loaded.name) as result:
        outcome = Outcome(result)
        outcome.plan = make_plan(loaded)
        runner = Runner(
            outcome.plan, Path(result.directory), options.launch, Progress(loaded.name), fresh=options.fresh
        )
        _compare(runner, options, outcome)
    return outcome


@contextlib.contextmanager
def recorded(loaded: LoadedCase, options: RunOptions, command: Command, name: str) -> Iterator[Result]:
    """A result to fill in, with a directory of its own.

    A failure to compare is a result too, with the verdict `error`, and is saved like any other.
    """
    started = time.monotonic()
    case = loaded.case
    redact = options.launch.redactor(case, loaded.overrides)
    overrides = [redact(override) for override in loaded.overrides]
    result = Result(command=command, case=name, verdict="error", gate=options.gate, precision=case.precision)
    result.started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
    result.rerun = shlex.join(["align", command, *loaded.arguments, *map(redact, _rerun_flags(loaded, options))])
    result.cwd = working_folder()
    with run_directory(name, options.out, options.root, rerun=result.rerun) as directory:
        result.directory = str(directory)
        try:
            yield result
        except AlignError as error:
            result.verdict, result.error = "error", str(error)
        result.untested[:0] = stand_ins(result.sides)
        result.gate_state = gate_state(result.sides, result.verdict != "error", overrides, freezing=options.freezing)
        result.seconds = round(time.monotonic() - started, 1)
        result.save(directory)
        write_run_report(result, directory, directory / REPORT_FILE)


def _compare(runner: Runner, options: RunOptions, outcome: Outcome) -> None:
    recipes = RecipeRun(runner)
    try:
        recipes.compare_inputs()
        dumps = _train(runner, outcome)
        recipes.learn({name: side.changes for name, side in outcome.result.sides.items()})
        _judge(runner, recipes, options, outcome, *dumps)
    except AlignError:
        outcome.result.findings = recipes.after_an_error()
        raise


def _train(runner: Runner, outcome: Outcome) -> tuple[Dumps, Dumps]:
    """Each side's free run and its lifted run, paired. In a lifted case those are one run."""
    sides = runner.plan.sides
    requests = [Request(side) for side in sides]
    if runner.plan.case.precision != "lifted":
        requests += [Request(side, "lifted", lifted=True) for side in sides]
    try:
        dumps = runner.run(*requests)
        raw = [runner.raw[dump.path] for dump in dumps]
        outcome.own, outcome.lifted = (dict(zip(sides, pair, strict=True)) for pair in (raw[:2], raw[-2:]))
    finally:
        outcome.result.sides = {
            name: side_record(runner, name, [runs[name] for runs in (outcome.own, outcome.lifted) if name in runs])
            for name in sides
        }
    for name, side in sides.items():
        require_claims(side, runner.plan.case.precision, outcome.own[name])
        require_claims(side, "lifted", outcome.lifted[name])
    return dict(zip(sides, dumps[:2], strict=True)), dict(zip(sides, dumps[-2:], strict=True))


def _judge(
    runner: Runner, recipes: RecipeRun, options: RunOptions, outcome: Outcome, own: Dumps, lifted: Dumps
) -> None:
    """The sides against each other first, since the baseline and the proofs depend on how that ends."""
    plan, result = runner.plan, outcome.result
    known = [entry for entry in plan.case.known if not entry.audit]
    policy, known_inputs = recipes.apart(Policy(options.gate, plan.case.waive, known))
    runner.progress.update("harness", "comparing")
    try:
        diagnosis = Diagnostician(runner, policy).diagnose(own, lifted)
        between = decide(diagnosis.comparison, policy)
        native = None if plan.case.precision == "lifted" else outcome.own
        held = options.baseline and (plan.case.needs_baseline or Store.beside(plan.loaded.path).lifted.exists())
        without = RoutineNote(_NO_BASELINE) if plan.loaded.pair else _NO_BASELINE  # two recipes never have one
        standing = stand_against_baseline(plan, outcome.lifted, native) if held else Standing(notes=[without])
    finally:
        runner.progress.update("harness", None)
    diverged = between.verdict == "diverged"
    beside = list(standing.findings(between.rows, explained=diverged))
    of_inputs, accepted_inputs = sort_known(recipes.findings([*between.findings, *between.accepted]), known_inputs)
    beside += of_inputs
    result.checks = [Check(name=SIDES_AGREE, passed=between.passed and not of_inputs), *filter(None, [standing.check])]
    if plan.case.prove_determinism and not diverged:
        for check, findings in prove_determinism(runner, outcome.own):
            result.checks.append(check)
            beside += findings
    doubts = [standing.error] if standing.error else []
    doubts += [part.text for dump in (*own.values(), *lifted.values()) for part in dump.left_out if part.matters]
    decided = decide(dataclasses.replace(diagnosis.comparison, beside=beside, doubts=doubts), policy)
    for name in decided.model_fields_set:
        setattr(result, name, getattr(decided, name))
    for finding in result.findings:
        if finding.is_fault and finding.rows:
            standing.attribute(finding)
    reference = next(iter(plan.sides))
    checkpoints = {name: side.checkpoint(runner.directory / INPUTS) for name, side in plan.sides.items()}
    blame_by_checkpoint(result.findings, lifted, checkpoints)
    recipes.name_keys([*result.findings, *result.accepted])
    result.accepted[:0] = accepted_inputs
    result.notes = [*between.notes, *recipes.notes]
    result.notes += [*_notes(runner, outcome.own), *diagnosis.notes, *standing.notes]
    result.notes += scalar_notes(outcome.lifted)
    result.untested += [*diagnosis.untested, *training_gaps(lifted[reference]), *row_gaps(result.rows)]
    result.untested += [*parameter_gaps(*lifted.values()), *recipe_gaps(plan.sides[reference])]
    result.untested += recipes.untested
    result.native_names = native_names(*own.values())
    result.not_compared = [part.text for dump in lifted.values() for part in dump.left_out]


def side_record(runner: Runner, name: str, dumps: Sequence[Dump]) -> Side:
    """`dumps` are the side's free runs, first that in the case's precision. It has none if it failed."""
    planned, prepared, dump = runner.plan.sides[name], runner.prepared[name], next(iter(dumps), None)
    trace = Path(name, TRACE_FILE)
    return Side(
        backend=planned.backend,
        **where_it_ran(planned, prepared.device, dump),
        dump=str(dump.path) if dump else "",
        trace=str(trace) if (runner.directory / trace).exists() else None,
        reused=name in runner.reused,
        losses=dump.losses if dump else {},
        info={**dump.info, "skipped_tensors": runner.skipped} if dump else {},
        environment=prepared.recorded,
        recipe=planned.side.recipe or "",
        changes=changes_in(dumps),
    )


def _notes(runner: Runner, dumps: dict[str, Dump]) -> Iterator[str]:
    sides = runner.plan.sides
    ran = []
    for name, side in sides.items():
        where = where_it_ran(side, runner.prepared[name].device, dumps[name])
        what = (BACKENDS[side.backend].workflow or side.backend) if side.backend else "a command"
        what = f"{what} {layout_words(where['parallel'])}".strip()
        ran.append(f"{name}: {what} on {where['device']}")
    yield RoutineNote("; ".join([*ran, runner.plan.case.precision]))
    ours, theirs = (dump.losses for dump in dumps.values())
    if ours and theirs:
        equal = sum(bool(np.float32(loss) == np.float32(theirs.get(step, np.nan))) for step, loss in ours.items())
        yield RoutineNote(f"the losses are equal as float32 at {equal} of {len(ours)} steps")
    staged = [name for name, side in sides.items() if side.parallel.pp > 1]
    for name in sides:
        yield from runner.prepared[name].notes
        yield from (f"{name}: {note}" for note in dumps[name].info.get("notes", ()))
        yield from precision_notes(sides[name], runner.plan.case.precision, dumps[name])
        if staged and name not in staged:
            yield f"{name} ran without pipeline parallelism; {staged[0]} ran with it"
        if dumps[name].info.get("emulated"):
            yield f"{name}'s bfloat16 is emulated: computed in float32, and rounded after each operation"
    for source in dict.fromkeys(runner.reused.values()):
        folders = ", ".join(sorted(folder for folder, run in runner.reused.items() if run == source))
        yield RoutineNote(f"reused {folders} from the run {source.name}, which had the same inputs; --fresh runs again")
