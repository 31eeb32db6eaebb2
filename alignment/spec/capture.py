"""What to capture, and how the ranks answer. Every Python process of a captured command imports this."""

from __future__ import annotations

import dataclasses
import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from alignment.dump.keys import STEP_COUNT, SUMMARY_KINDS

VARIABLE = "ALIGN_CAPTURE"
FAILURE_SUFFIX = ".failure"


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which tensors a run keeps."""

    steps: tuple[int, ...] | None = None  # None: every step
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    state_steps: tuple[int, ...] = ()  # those at whose start the weights and the optimizer's state are kept

    def has_step(self, step: int) -> bool:
        return self.steps is None or step in self.steps

    def has_name(self, name: str) -> bool:
        return any(fnmatchcase(name, p) for p in self.include) and not any(fnmatchcase(name, p) for p in self.exclude)

    def wants(self, step: int, kind: str, name: str) -> bool:
        if kind in SUMMARY_KINDS:
            return True
        if not self.has_step(step):
            return False
        if kind == "weight" and step > 1 and self.has_step(step - 1) and step not in self.state_steps:
            return False  # the step before has recorded it as `updated`
        return kind == "batch" or (kind, name) in (("output_grad", "loss"), STEP_COUNT) or self.has_name(name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptureOptions(Selection):
    out: str
    run: str = ""  # ties the ranks of one dump together
    side: str = ""
    last_step: int | None = None  # nothing is recorded after it. Losses are kept at every step up to it
    first_step: int = 1  # above 1 in the process that resumes a case's run
    handover: str = ""  # the folder in which that run's first process leaves its checkpoint for the second
    ranks: tuple[int, ...] | None = None  # None: all
    digests_only: bool = False
    sketch: bool = False
    lift: bool = False
    te_off: bool = False
    pad_multiple: int | None = dataclasses.field(default=None, metadata={"gt": 0})
    packed: bool = False  # the rows are known to be packed, even where one has a single document
    names: tuple[str, ...] = ()  # files, or the names of bundled maps
    checkpoint: str = ""  # a folder of weights, against which parameters are placed
    batches: str = ""  # a case's .npz, which says where padding begins when the model is not told
    isolate: str | None = None  # the dump whose tensors each tap passes on
    one_sided: str = ""  # a file that lists the taps which only one side has, and which isolation leaves alone
    reweigh: tuple[tuple[int, int, float], ...] = ()  # a step, a microbatch, and a factor for its share in isolation
    keep_bits: bool = True  # whether to leave out a tap that would change the order of a sum
    # Tensors whose operations are traced. Each is a key's four parts, and the two names of the module that makes it:
    # the framework's, and the dump's.
    trace: tuple[tuple[int, int | None, str, str, str, str], ...] = ()

    @property
    def pending(self) -> Path:
        """Where ranks leave their manifests, or why they have none. Only the command's caller completes the dump."""
        return Path(self.out, "pending")

    @property
    def save_to(self) -> Path | None:
        """Where a driver saves after its last step."""
        return Path(self.handover) if self.handover and self.first_step == 1 else None

    @property
    def load_from(self) -> Path | None:
        """What a driver loads before its first step."""
        return Path(self.handover) if self.first_step > 1 else None

    def to_json(self) -> str:
        return json.dumps({field.name: getattr(self, field.name) for field in dataclasses.fields(CaptureOptions)})

    @staticmethod
    def from_json(text: str) -> CaptureOptions:
        return CaptureOptions(**{name: with_tuples(value) for name, value in json.loads(text).items()})


def with_tuples(value: Any) -> Any:
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value
