"""Making the cut: everything is checked first, and the new folder appears whole or not at all."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.cutting.config import EXPERT, LAYER, Cut, cut_config
from alignment.cutting.weights import Copy, files_by_tensor, layers_in, plan_copies, write_weights
from alignment.errors import AlignError
from alignment.files import read_json_object, write_atomic
from alignment.reference.architecture import Architecture

SHARD_BYTES = 5 * 10**9

_SAME_STRUCTURE = {"kimi_k2": "deepseek_v3"}
# Tokenizers, chat templates, the code that some configs refer to, and the terms that the weights came under.
_COMPANIONS = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model", "*.tiktoken"),
    *("chat_template.*", "generation_config.json", "*.py", "LICENSE*"),
)


@dataclass(frozen=True)
class Summary:
    cut: Cut
    tensors: int
    nbytes: int
    changed: dict[str, tuple[Any, Any]]  # config key -> before, after
    notes: list[str]


def cut_checkpoint(
    source: Path,
    out: Path,
    layers: Sequence[int] | None = None,
    experts: Sequence[int] | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Summary:
    """`layers` and `experts` are the source's numbers; None keeps all. MTP layers are always kept."""
    _check_destination(source, out)
    where = source / "config.json"
    original, files = read_json_object(where), files_by_tensor(source)
    model_type = str(original.get("model_type"))
    model = Architecture(original | {"model_type": _SAME_STRUCTURE.get(model_type, model_type)}, where)
    cut = Cut(
        _chosen("layer", range(model.layers) if layers is None else layers, model.layers),
        sorted(layer for layer in layers_in(files) if layer >= model.layers),
        None if experts is None else _chosen("expert", experts, model.experts),
    )
    notes: list[str] = []
    config = cut_config(model, cut, notes)
    copies = plan_copies(files, model, cut)
    _check_complete(copies, Architecture(config, where), cut, source)
    config["model_type"] = model_type
    _write(source, out, config, copies, shard_bytes)
    changed = {key: (original.get(key), value) for key, value in config.items() if original.get(key) != value}
    return Summary(cut, len(copies), sum(copy.nbytes for copy in copies), changed, notes)


def _check_destination(source: Path, out: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise AlignError(f"{out}: lies in the source checkpoint, which is never written to")
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise AlignError(f"{out}: already exists; choose a new folder")


def _chosen(what: str, numbers: Sequence[int], count: int) -> list[int]:
    if not count:
        raise AlignError(f"the model has no {what}s")
    if not numbers:
        raise AlignError(f"at least one {what} must be kept")
    if outside := [number for number in numbers if not 0 <= number < count]:
        mtp = "; MTP layers are kept without being named" if what == "layer" else ""
        raise AlignError(f"there is no {what} {outside[0]}: the model's are 0 to {count - 1}{mtp}")
    return sorted(set(numbers))


def _check_complete(copies: list[Copy], model: Architecture, cut: Cut, source: Path) -> None:
    """By name only, because quantised weights have shapes of their own, and extra tensors for their scales."""
    modules = {copy.name.rpartition(".")[0] for copy in copies}
    for name in model.tensors():
        module = name.rpartition(".")[0]
        stacked = EXPERT.split(module)[0].rstrip(".")
        if module not in modules and stacked not in modules:
            layer = LAYER.search(name)
            origin = f", layer {(cut.layers + cut.mtp)[int(layer[0])]} of the source" if layer else ""
            raise AlignError(f"{source}: the checkpoint does not match its config: the cut would lack {name}{origin}")


def _write(source: Path, out: Path, config: dict[str, Any], copies: list[Copy], shard_bytes: int) -> None:
    target = out.resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.mkdir(parents=True)
        needed, free = sum(copy.nbytes for copy in copies), shutil.disk_usage(partial).free
        if needed > free:
            raise AlignError(f"{out}: the cut needs {needed:,} bytes, and {free:,} are free")
        write_weights(copies, partial, shard_bytes)
        write_atomic(partial / "config.json", json.dumps(config, indent=2) + "\n")
        for path in {path for pattern in _COMPANIONS for path in source.glob(pattern) if path.is_file()}:
            shutil.copyfile(path, partial / path.name)
        partial.rename(target)  # fails, rather than replaces, if something has been put there meanwhile
    except OSError as error:
        raise AlignError(f"{out}: cannot write: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
