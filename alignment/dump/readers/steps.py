"""The steps that a dump, a PaDiff dump or an anchor log must hold."""

from __future__ import annotations

from alignment.dump.model import Dump, LeftOut
from alignment.dump.readers.options import ReadOptions
from alignment.errors import AlignError


def require_steps(dump: Dump, required: int | None) -> None:
    steps = set(dump.steps) if required else set()
    if missing := next((step for step in range(1, (required or 0) + 1) if step not in steps), None):
        found = f"it ends at step {missing - 1}" if missing > max(steps) else f"step {missing} is missing"
        raise AlignError(f"{dump.path}: {required} steps are required, but {found}")


def match_steps(a: Dump, b: Dump, options: ReadOptions, *, anchors: bool) -> None:
    """Both sides need the same steps. Past those that are required, the longer is cut to the shorter."""
    shorter, longer = sorted((a, b), key=lambda dump: dump.steps[-1])
    end, last = shorter.steps[-1], longer.steps[-1]
    if end < last and not options.steps:
        mtp = "; if only one side prints its MTP loss, say so with --order-a or --order-b"
        raise AlignError(
            f"{shorter.path}: truncated? It ends at step {end}, and {longer.path} at step {last};"
            f" pass --steps {end} if that many are enough{mtp if anchors and not last % end else ''}"
        )
    if end < last:
        longer.tensors = {key: tensor for key, tensor in longer.tensors.items() if key.step <= end}
        a.info["notes"].append(f"{longer.path} goes on to step {last}; steps after {end} were not compared")
        a.left_out.append(LeftOut(f"{longer.path}: the steps after {end}", False))
    if odd := set(a.steps) ^ set(b.steps):
        lacking = b if min(odd) in a.steps else a
        raise AlignError(f"{lacking.path}: step {min(odd)} is missing; log every step on both sides")
