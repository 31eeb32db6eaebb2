"""The smallest scale error that is found when it exists only in bf16, in each kind of module.

python -m benchmarks.faults.drift [PERCENT ...]
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from alignment.launch.parents import warm_parents

from .catalogue import Fault
from .scoring import run

# Each kind's layer in the Paddle model, and its name in a finding. Isolation lets one run test them all.
MODULES = {
    "embedding": ("model.embedding.embed_tokens", "model.embed_tokens"),
    "linear": ("model.layers.0.self_attn.o_proj",) * 2,
    "dense MLP": ("model.layers.0.mlp",) * 2,
    "RMS norm": ("model.layers.1.input_layernorm",) * 2,
    "experts": ("model.layers.1.mlp.experts",) * 2,
    "attention": ("model.layers.2.self_attn",) * 2,
    "router": ("model.layers.3.mlp.gate",) * 2,
}
PERCENTS = (1.0, -1.0, 0.7, 0.5, 0.4, 0.3)


def diagnose(percent: float, out: Path) -> list[dict[str, Any]]:
    factors = {layer: 1 + percent / 100 for layer, _ in MODULES.values()}
    sets = ("train.steps=1", f"sides.paddle.env.SCALED='{json.dumps(factors)}'")
    result = run([Fault("scaled_in_bf16", case="glm52_bf16", sets=sets)], out, "bfloat16")
    if result["verdict"] == "error":
        raise RuntimeError(result["error"])
    return result["findings"]


def is_found(findings: list[dict[str, Any]], kind: str) -> bool:
    wanted = ("forward", MODULES[kind][1], ["paddle"])
    return any((each["phase"], each["name"], each["sides_at_fault"]) == wanted for each in findings)


def main() -> int:
    """Exits with 1 if an error of 1% or more is missed, or if any other module is blamed."""
    sound = True
    print(f"| Error | {' | '.join(MODULES)} | Other findings |\n|{'---|' * (len(MODULES) + 2)}")
    with tempfile.TemporaryDirectory(prefix="align-drift-") as scratch, warm_parents():
        for percent in map(float, sys.argv[1:] or PERCENTS):
            findings = diagnose(percent, Path(scratch, f"run{percent:g}".replace(".", "_")))
            found = [is_found(findings, kind) for kind in MODULES]
            others = [each["name"] for each in findings if each["name"] not in dict(MODULES.values()).values()]
            cells = ["found" if each else "no" for each in found]
            print(f"| {percent:+g}% | {' | '.join(cells)} | {', '.join(others) or 'none'} |", flush=True)
            sound &= not others and (all(found) or abs(percent) < 1)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
