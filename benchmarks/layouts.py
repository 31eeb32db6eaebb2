"""Hold each parallel layout of Megatron against Megatron in one process, lifted, and print a table.

python benchmarks/layouts.py [WORD...]    only the rows whose name has all the words
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

TP2_SP = {"tp": 2, "sp": True}
ALLGATHER = {"moe_token_dispatcher_type": "allgather", "megatron_extra_kwargs": {"variable_seq_lengths": False}}
MODELS: dict[str, dict[str, Any]] = {
    "glm_moe_dsa": {},
    "glm4_moe": {"use_qk_norm": True},
    "minimax_m2": {},
    "deepseek_v3": {},
    "llama": {"tie_word_embeddings": True},
}


class Layout(NamedTuple):
    model: str
    parallel: dict[str, Any]
    recompute: bool = False
    options: dict[str, Any] | None = None
    origin: str | None = None  # where Megatron itself is wrong in this layout: the last step of the module's name

    @property
    def name(self) -> str:
        settings = self.parallel | {"recompute": self.recompute} | (self.options or {})
        shown = {key: value for key, value in settings.items() if value and not isinstance(value, dict)}
        words = [key if value is True else f"{key}={value}" for key, value in shown.items()]
        return " ".join([self.model, *words])


LAYOUTS = [
    Layout("glm_moe_dsa", {}, recompute=True),
    Layout("glm_moe_dsa", {"dp": 2}),
    Layout("glm_moe_dsa", {"ep": 4}),
    Layout("glm_moe_dsa", {"ep": 2}, options=ALLGATHER),
    Layout("glm_moe_dsa", {"ep": 2, "pp": 2}, recompute=True),
    Layout("glm_moe_dsa", TP2_SP),
    Layout("glm_moe_dsa", TP2_SP | {"ep": 2}, recompute=True),
    Layout("glm_moe_dsa", TP2_SP | {"ep": 2, "pp": 2}),
    Layout("glm_moe_dsa", {"tp": 4, "sp": True}),
    Layout("glm4_moe", {"ep": 2, "dp": 4}),
    Layout("glm4_moe", TP2_SP | {"ep": 2}),
    Layout("glm4_moe", TP2_SP | {"ep": 4}),
    Layout("minimax_m2", {"ep": 2, "pp": 2}),
    Layout("minimax_m2", TP2_SP | {"dp": 2}),
    Layout("deepseek_v3", {"ep": 2, "pp": 2}),
    Layout("deepseek_v3", TP2_SP, origin="self_attn"),
    Layout("llama", {"tp": 2}),
    Layout("llama", TP2_SP | {"pp": 2}),
    Layout("llama", {"pp": 4}, options={"recompute_granularity": "selective"}),
    Layout("llama", {"pp": 2, "vpp": 2}),
]


def run(layout: Layout, folder: Path) -> dict[str, Any]:
    candidate = {"parallel": layout.parallel, "train": {"recompute": layout.recompute}, "options": layout.options or {}}
    case = {
        "model": {"tiny": layout.model, **MODELS[layout.model]},
        "train": {"steps": 2, "microbatches": 4, "indexer_loss_weight": 0.01 if layout.model == "glm_moe_dsa" else 0},
        "sides": {"alone": {"backend": "megatron"}, "parallel": {"backend": "megatron", **candidate}},
    }
    (folder / "case.yaml").write_text(yaml.safe_dump(case, sort_keys=False))
    command = ["run", str(folder / "case.yaml"), "--no-baseline", "--json", "--out", str(folder / "run")]
    return json.loads(subprocess.run([sys.executable, "-m", "alignment", *command], capture_output=True).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words
    chosen = [layout for layout in LAYOUTS if all(word in layout.name for word in words)]
    if not chosen:
        parser.error("no layout has all of these words")
    print("| Layout | Tensors | Largest error | Result |\n|---|---|---|---|")
    surprises = 0
    for layout in chosen:
        with tempfile.TemporaryDirectory() as folder:
            result = run(layout, Path(folder))
        origins = {finding["name"].rpartition(".")[2] for finding in result["findings"]}
        expected = origins == {layout.origin} if layout.origin else result["passed"]
        surprises += not expected
        outcome = result["error"] or " ".join([result["verdict"], *sorted(origins)])
        cells = [layout.name, f"{result['compared']:,}", f"{float(result['max_error'] or 0):.0e}", outcome]
        print(f"| {' | '.join(cells)}{'' if expected else ' (UNEXPECTED)'} |", flush=True)
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
