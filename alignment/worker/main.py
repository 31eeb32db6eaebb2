"""The program that each rank runs: `python -m alignment.worker.main JOB.json`."""

from __future__ import annotations

import faulthandler
import importlib
import json
import sys
import traceback
from pathlib import Path

from alignment.errors import AlignError, ExitStatus
from alignment.spec.job import Job
from alignment.worker.protocol import ERROR, PROGRESS


def main(job_file: str) -> int:
    faulthandler.enable()
    try:
        job = Job.load(Path(job_file))
        print(f"{PROGRESS}importing {job.backend}", flush=True)
        importlib.import_module(f"alignment.drivers.{job.backend}.train").train(job)
    except AlignError as error:
        message = str(error)
    except Exception as error:
        traceback.print_exc()
        message = f"{type(error).__name__}: {error}"
    else:
        return 0
    print(ERROR + json.dumps(message), flush=True)
    return ExitStatus.ERROR


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
