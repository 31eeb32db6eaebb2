"""Files for other tools, written beside a side's dump."""

from __future__ import annotations

import json
from pathlib import Path

from alignment.dump.model import Dump
from alignment.files import read_json_object, write_atomic

TRACE_FILE = "trace.json"


def write_loss_file(dump: Dump, framework: str, folder: Path) -> None:
    """The `loss.json` that alignment engineers' own gates read."""
    losses = dump.losses
    content = {"framework": framework, "raw": True, "stage": "training_callback_complete"}
    content |= {"steps": list(losses), "losses": list(losses.values())}
    write_atomic(folder / "loss.json", json.dumps({"schema": "glm52-machine-loss/v1", **content}))


def merge_traces(folder: Path) -> None:
    """Join the ranks' pipeline timelines into one that Perfetto opens."""
    if parts := sorted(folder.glob("trace.rank*.json")):
        events = [event for part in parts for event in read_json_object(part).get("traceEvents", [])]
        write_atomic(folder / TRACE_FILE, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
