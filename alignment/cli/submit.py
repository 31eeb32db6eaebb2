"""`align submit CASE`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import shlex
import sys
from pathlib import Path

from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.cli import run
from alignment.cli.launch_flags import launch_choices
from alignment.cli.output import print_result
from alignment.errors import AlignError
from alignment.files import write_atomic
from alignment.folders.directory import SCRIPT_FILE, run_directory, run_path
from alignment.launch import slurm
from alignment.launch.job_script import JOB_LOG, JobScript, check_job, job_script
from alignment.launch.processes import tail
from alignment.result import RESULT_FILE, Result

_SBATCH_FLAGS = ("partition", "account", "time", "gpus-per-node")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run.add_arguments(parser)
    add = parser.add_argument_group("the job").add_argument
    add("--dry-run", action="store_true", help="print the script; write and submit nothing")
    add("--wait", action="store_true", help="wait for the job, print its result, and exit with its status")
    for name in _SBATCH_FLAGS:
        add(f"--{name}", help="as in sbatch")
    add("--sbatch", action="append", default=[], metavar="NAME[=VALUE]", help="any other option, such as mem=64G")


def execute(args: argparse.Namespace) -> int:
    loaded = load_case(args.case, args.set, args.backend)
    plan, choices = make_plan(loaded), dataclasses.replace(launch_choices(args), nodes=args.nodes or 1)
    check_job(plan, choices)
    arguments = [str(loaded.path), *_run_arguments(args), *choices.arguments()]

    def script_for(directory: Path) -> JobScript:
        return job_script(plan, choices, directory, arguments, _sbatch_options(args))

    script = script_for(run_path(loaded.name, args.out))  # a bad option is refused before anything is written
    if args.dry_run:
        print(json.dumps({"script": script.text}) if args.json else script.text.rstrip())
        return 0
    # Claiming the directory sets an earlier run's result aside, so that it cannot be taken for this job's.
    typed = shlex.join(["align", *map(choices.redactor(loaded.case, loaded.overrides), args.argv)])
    with run_directory(loaded.name, args.out, rerun=typed) as directory:
        script = script_for(directory)
        write_atomic(directory / SCRIPT_FILE, script.text)
    with slurm.submitted(directory / SCRIPT_FILE, script.secrets, wait=args.wait) as (job, wait):
        print(f"submitted job {job}; its log and result will be in {directory}", file=sys.stderr, flush=True)
        status = wait()
    if args.wait:
        return _report(job, status, directory, args)
    print(json.dumps({"job": job, "directory": str(directory)}) if args.json else job)
    return 0


def _run_arguments(args: argparse.Namespace) -> list[str]:
    words = [f"--set={override}" for override in args.set] + [f"--gate={args.gate}"]
    words += [f"--backend={args.backend}"] if args.backend else []
    return words + ["--no-baseline"] * args.no_baseline + ["--fresh"] * args.fresh + ["--verbose"] * args.verbose


def _sbatch_options(args: argparse.Namespace) -> dict[str, str | None]:
    options = {name: value for name in _SBATCH_FLAGS if (value := getattr(args, name.replace("-", "_")))}
    for text in args.sbatch:
        name, equals, value = text.removeprefix("--").partition("=")
        options[name] = value if equals else None
    return options


def _report(job: str, status: int, directory: Path, args: argparse.Namespace) -> int:
    """sbatch also exits with 1 when Slurm ended the job, so only a result can say `diverged`."""
    result = Result.load(directory) if (directory / RESULT_FILE).exists() else None
    if result is None or result.exit_status != status:
        log = directory / JOB_LOG.replace("%j", job)
        lines = tail(log.read_text(errors="replace")) if log.exists() else ""
        raise AlignError(f"job {job} ended without a verdict (sbatch gave status {status})\n  log: {log}{lines}")
    print_result(result, as_json=args.json, verbose=args.verbose)
    return result.exit_status
