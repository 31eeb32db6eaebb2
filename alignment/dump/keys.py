"""What identifies a tensor within a run."""

from __future__ import annotations

from typing import Literal, NamedTuple

Phase = Literal["load", "forward", "backward", "update"]
PHASES: tuple[Phase, ...] = ("load", "forward", "backward", "update")

PHASE_OF_KIND: dict[str, Phase] = {
    "batch": "load",  # token ids, labels and positions
    "weight": "load",  # a parameter or buffer as the step finds it
    # Adam's state as the step finds it, which is recorded only where a run was resumed.
    "first_moment": "load",
    "second_moment": "load",
    "master": "load",  # the copy of a weight that the optimizer updates
    "step_count": "load",
    "input": "forward",
    "output": "forward",
    "scores": "forward",  # what a top-k chose from, along the last axis
    "choice": "forward",  # top-k indices along the last axis, compared as sets; -1 is an empty slot
    "loss": "forward",
    "output_grad": "backward",
    "input_grad": "backward",
    "grad": "backward",  # of a parameter: accumulated, reduced over ranks and normalised, but not clipped
    "optimizer": "update",  # gradient norm, clip factor, learning rate
    "updated": "update",  # a parameter after the step; its master copy where there is one
}
IGNORED_LABEL = -100
MOMENT_KINDS = ("first_moment", "second_moment")
STEP_COUNT = ("step_count", "optimizer.step_count")  # its kind and name
STATE_KINDS = (*MOMENT_KINDS, "master", "step_count")
PARAMETER_KINDS = ("weight", "grad", "updated", *MOMENT_KINDS, "master")
SUMMARY_KINDS = ("loss", "optimizer")  # scalars, kept at every step whatever the filters say


class Key(NamedTuple):
    step: int  # from 1
    micro: int | None  # the microbatch's place in the global batch, from 0; None for the step as a whole
    kind: str
    name: str

    @property
    def phase(self) -> Phase:
        return PHASE_OF_KIND[self.kind]

    @property
    def blank(self) -> int:
        """What stands where a packed document has ended."""
        return -1 if self.kind == "choice" else IGNORED_LABEL if self[2:] == ("batch", "labels") else 0

    def __str__(self) -> str:
        micro = "" if self.micro is None else f", microbatch {self.micro}"
        return f"{self.name} ({self.kind}, step {self.step}{micro})"
