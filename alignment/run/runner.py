"""From requests for dumps to dumps: jobs, workers, and how many run at once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil

from alignment.case.plan import Plan
from alignment.dump.digest import digest_of_files
from alignment.dump.model import Dump
from alignment.dump.reader import open_dump
from alignment.errors import AlignError
from alignment.files import write_atomic
from alignment.folders.directory import INPUTS, JOB_FILE
from alignment.launch.forking import start_importing
from alignment.launch.pins.installed import read_ahead
from alignment.launch.prepare import LaunchChoices, PreparedSide, prepare_side
from alignment.launch.workers import run_worker
from alignment.run import reuse
from alignment.run.artifacts import merge_traces, write_loss_file
from alignment.run.command_side import run_captured
from alignment.run.completeness import require_checkpoint_used, require_complete
from alignment.run.jobs import job_of
from alignment.run.paired import Paired
from alignment.run.progress import Progress
from alignment.run.resuming import parts_of, with_resume
from alignment.spec.drawn import Drawn
from alignment.spec.job import Job, Parallel

# For deciding whether two workers fit at once: a framework's own footprint, and a float64 parameter with its
# gradient, Adam's moments and the copies made while stepping.
_BYTES_A_RANK = 1 << 30
_BYTES_A_PARAMETER = 64
_ONE_SIDED = "one_sided.json"
_ROWS = "rows.json"

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """One run of one side. The fields after `label` override the case's."""

    side: str
    label: str = ""  # names its folder: `SIDE.LABEL`
    lifted: bool = False
    steps: int | None = None
    job: dict[str, Any] = field(default_factory=dict)  # further fields of the job, which have the last word
    against: Dump | None = None  # isolate against this
    pad_multiple: int | None = None
    reweigh: tuple[tuple[int, int, float], ...] = ()  # (step, microbatch, the factor on its share of the gradient)
    fresh: bool = False  # it is to repeat another run, so it shares neither a dump nor a parent process with that one

    @property
    def folder(self) -> str:
        return f"{self.side}.{self.label}" if self.label else self.side


class Runner:
    def __init__(self, plan: Plan, directory: Path, choices: LaunchChoices, progress: Progress, *, fresh: bool) -> None:
        self.plan, self.directory, self.progress, self._fresh = plan, directory, progress, fresh
        self.prepared, self._choices = self._prepare_sides(choices), choices
        self._other_layouts: dict[tuple[str, Parallel], PreparedSide] = {}
        self._preparing = threading.Lock()
        for name, side in self.prepared.items():
            if side.framework and (fresh or not reuse.ran_before(with_resume(self._job(Request(name))), side)):
                start_importing(side)
                if plan.case.prove_determinism and not plan.loaded.overrides:  # it will probably get as far as that
                    start_importing(side, second=True)
        self.skipped = plan.write_inputs(directory / INPUTS)
        self.reused: dict[str, Path] = {}  # a request's folder -> the run that its dump came from
        self.raw: dict[Path, Dump] = {}  # each dump as its side wrote it
        self._paired: Paired | None = None  # by the first request, which is for the sides' free runs
        self._has_command = any(side.command for side in plan.case.sides.values())
        self._gpu = threading.Lock()
        self._digests: dict[object, str] = {}

    def _prepare_sides(self, choices: LaunchChoices) -> dict[str, PreparedSide]:
        def prepare(name: str) -> PreparedSide:
            world_size = self.plan.sides[name].parallel.world_size
            return prepare_side(self.plan.case, name, world_size, self.directory, choices)

        # A user's hooks may build on each other and run for long, and so may tuning: those go one side after the other.
        options = choices.options(self.plan.case)
        with ThreadPoolExecutor() as pool:
            each = map if options.hooks or options.tuning else pool.map
            return dict(zip(self.plan.sides, each(prepare, self.plan.sides), strict=True))

    def train(self, *requests: Request) -> list[Dump]:
        """The dumps as their sides wrote them."""
        return self._together([functools.partial(self._run, request) for request in requests])

    def run(self, *requests: Request) -> list[Dump]:
        """The dumps as the two sides are compared."""
        dumps = self.train(*requests)
        self.raw |= {dump.path: dump for dump in dumps}
        if self._paired is None:
            if self.plan.source and not self._has_command and not self.plan.loaded.recipes:
                require_checkpoint_used(
                    dumps, [name for name in self.plan.source.tensors() if name not in self.skipped]
                )
            self._paired = Paired(dumps)
            self._paired.write_one_sided(self.directory / INPUTS / _ONE_SIDED)
            return self._paired.free
        first = next(iter(self.plan.sides))
        return [
            dump if each.fresh else self._paired.later(dump, own_names=each.side != first and not each.against)
            for each, dump in zip(requests, dumps, strict=True)
        ]

    def draw(self, label: str, keys: Mapping[str, dict[str, Any]]) -> list[Drawn]:
        """The rows that each side's recipe gives by itself, with some keys changed."""
        return self._together([functools.partial(self._draw, Request(side, label), keys[side]) for side in keys])

    def _together(self, tasks: Sequence[Callable[[threading.Event], T]]) -> list[T]:
        """The first failure stops the other workers, and is the one that is raised."""
        cancel = threading.Event()
        with ThreadPoolExecutor(self._workers()) as pool:
            futures = [pool.submit(task, cancel) for task in tasks]
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                cancel.set()
        return [future.result() for future in futures]

    def _draw(self, request: Request, keys: dict[str, Any], cancel: threading.Event) -> Drawn:
        """In one process and in float32, which give the same rows and are the quickest to start."""
        name, folder, job = request.side, self.directory / request.folder, self._job(request)
        job = dataclasses.replace(job, options=job.options | keys, draw_to=str(folder / _ROWS))
        file = str(self.plan.loaded.recipes[name].recipe.path)
        job = dataclasses.replace(job, parallel=Parallel(), lift=False, dtype="float32", recipe_file=file)
        write_atomic(folder / JOB_FILE, job.to_file())
        side = dataclasses.replace(self.prepared[name], world_size=1, hosts=self.prepared[name].hosts[:1])
        try:
            with self._turn(request) as on_progress:
                run_worker(
                    side, folder / JOB_FILE, folder / "logs", timeout=self.plan.case.timeout,
                    on_progress=on_progress, cancel=cancel,
                )  # fmt: skip
        finally:
            self.progress.update(request.folder, None)
        return Drawn.read(folder / _ROWS)

    def _workers(self) -> int:
        needed = 0
        for side in self.plan.sides.values():
            parameters = sum(map(math.prod, side.source.tensors().values())) if side.source else 0
            needed += side.parallel.world_size * _BYTES_A_RANK + side.parallel.dp * parameters * _BYTES_A_PARAMETER
        # Two copies of a user's command might want the same port or folder.
        alone = self._has_command or any(side.hosts for side in self.prepared.values())
        return 1 if alone or needed > psutil.virtual_memory().available / 2 else 2

    def _job(self, request: Request) -> Job:
        out = self.directory / request.folder / "dump"
        job = job_of(self.plan, request.side, self.directory / INPUTS, out, self.prepared[request.side].device)
        steps, padding = request.steps or job.recipe.steps, request.pad_multiple or job.recipe.pad_multiple
        if job.steps is not None:
            job = dataclasses.replace(job, steps=tuple(step for step in job.steps if step <= steps))
        job = dataclasses.replace(
            job,
            lift=job.lift or request.lifted,
            dtype="float32" if request.lifted else job.dtype,
            recipe=dataclasses.replace(job.recipe, steps=steps, pad_multiple=padding),
            last_step=steps,
            isolate=str(request.against.path) if request.against else None,
            one_sided=str(self.directory / INPUTS / _ONE_SIDED) if request.against else "",
            reweigh=request.reweigh,
            keep_bits=job.keep_bits and (request.fresh or not request.label),
        )
        job = dataclasses.replace(job, **request.job)
        return dataclasses.replace(job, device=self._prepared_for(job).device)

    def _prepared_for(self, job: Job) -> PreparedSide:
        """Another layout than the case's has other variables, and may not fit on the GPUs."""
        name, case = job.side, self.plan.case
        if job.parallel == self.plan.sides[name].parallel:
            return self.prepared[name]
        with self._preparing:
            if (name, job.parallel) not in self._other_layouts:
                sides = case.sides | {name: case.sides[name].model_copy(update={"parallel": job.parallel})}
                self._other_layouts[name, job.parallel] = prepare_side(
                    case.model_copy(update={"sides": sides}),
                    name,
                    job.parallel.world_size,
                    self.directory,
                    self._choices,
                )
            return self._other_layouts[name, job.parallel]

    def _run(self, request: Request, cancel: threading.Event) -> Dump:
        if cancel.is_set():
            raise AlignError("cancelled")
        job, side = with_resume(self._job(request)), self.prepared[request.side]
        folder = Path(job.out).parent
        if Path(job.out).exists():
            raise AlignError(f"{job.out}: already exists, and is not from a run; choose another --out")
        write_atomic(folder / JOB_FILE, job.to_file())
        try:
            dump = self._train(request, job, cancel) if job.backend else self._capture(request, job, cancel)
        finally:
            self.progress.update(request.folder, None)
            merge_traces(folder)
        require_complete(dump, job)
        write_loss_file(dump, side.framework or str(dump.info.get("framework")), folder)
        return dump

    def _train(self, request: Request, job: Job, cancel: threading.Event) -> Dump:
        side = self._prepared_for(job)
        reusable = not request.fresh and reuse.reusable(job, side)
        key = reuse.reuse_key(job, side, self._inputs_digest(job)) if reusable else None
        started = time.time_ns()
        if key and not self._fresh and (source := reuse.recall(key, job)):
            self.reused[request.folder] = source
        else:
            with self._turn(request) as on_progress:
                for folder in parts_of(job):
                    run_worker(
                        side, folder / JOB_FILE, folder / "logs", timeout=self.plan.case.timeout,
                        on_progress=on_progress, cancel=cancel, second_start=request.fresh,
                    )  # fmt: skip
        dump = open_dump(Path(job.out))
        if key and request.folder not in self.reused:
            reuse.remember(key, job, started)
        if request.folder in self.reused and not request.label:  # the other side is probably still training
            read_ahead(dump.info.get("packages", {}))
        return dump

    def _inputs_digest(self, job: Job) -> str:
        """A checkpoint may take minutes to read, so it is read again only if one of the files has changed."""
        files = [*sorted(Path(job.checkpoint).iterdir()), Path(job.batches)]
        state = tuple((file, (stat := file.stat()).st_ino, stat.st_size, stat.st_ctime_ns) for file in files)
        if state not in self._digests:
            self._digests[state] = digest_of_files(files)
        return self._digests[state]

    def _capture(self, request: Request, job: Job, cancel: threading.Event) -> Dump:
        with self._turn(request) as on_progress:
            return run_captured(self.plan, job, self.prepared[request.side], on_progress, cancel)

    @contextlib.contextmanager
    def _turn(self, request: Request) -> Iterator[Callable[[str], None]]:
        """Wait for the GPUs if the side uses them, and yield the way to report its progress."""
        self.progress.update(request.folder, "starting")
        with self._gpu if self.prepared[request.side].device == "cuda" else contextlib.nullcontext():
            yield functools.partial(self.progress.update, request.folder)
