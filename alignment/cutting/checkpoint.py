"""Making the cut: everything is checked first, and the new folder appears whole or not at all."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alignment.cutting.config import Cut, changed_keys, decoder_stack, numbered, quantization_keys
from alignment.cutting.expected import Expected, expected_of
from alignment.cutting.weights import Copy, files_by_tensor, has_expert_rows, plan_copies, with_rows, write_weights
from alignment.errors import AlignError
from alignment.files import read_json_object, write_atomic
from alignment.spec.model import MTP_MODULE, SPELLINGS, ModelConfig

SHARD_BYTES = 5 * 10**9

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
    given, files = ModelConfig(read_json_object(where), where), files_by_tensor(source)
    notes: list[str] = []
    try:
        before = expected_of(given.config, where)
    except AlignError as error:
        before = None
        notes.append(f"the cut follows the keys in config.json alone, and was not checked against a model: {error}")
    model = before.model if before else given
    cut = _cut_of(model, files, layers, experts)
    keys = changed_keys(model, cut, notes) | _mtp_keys(given, files, cut, notes)
    config = given.with_keys(keys) | quantization_keys(given.config, cut)
    copies = plan_copies(files, model, cut)
    if before:
        after = expected_of(config, f"the cut of {source}")
        _check_complete(copies, after, cut, source)
        _check_same_layers(before, after, cut, source)
    _write(source, out, config, copies, shard_bytes)
    old, new = (each.config | each.text for each in (given, ModelConfig(config)))
    changed = {key: (old.get(key), value) for key, value in new.items() if old.get(key) != value}
    changed.pop("text_config", None)
    return Summary(cut, len(copies), sum(copy.nbytes for copy in copies), changed, notes)


def _cut_of(
    model: ModelConfig, names: Collection[str], layers: Sequence[int] | None, experts: Sequence[int] | None
) -> Cut:
    for fact, count in (("layers", model.layers), ("experts", model.experts if experts is not None else 0)):
        if count is None:
            raise AlignError(f"{model.where}: none of {', '.join(SPELLINGS[fact])} gives the number of {fact}")
    count = model.layers or 0
    stack = decoder_stack(names, count, model.where)
    held = {place[1] for name in names if (place := numbered(name)) and place[0] == stack}
    return Cut(
        _chosen("layer", range(count) if layers is None else layers, count),
        sorted(layer for layer in held if layer >= count),
        None if experts is None else _chosen("expert", experts, model.experts or 0),
        stack,
    )


def _mtp_keys(model: ModelConfig, names: Collection[str], cut: Cut, notes: list[str]) -> dict[str, int]:
    if any(map(MTP_MODULE.search, names)):  # MTP is a module of its own, which stays whole
        return {}
    promised = [key for key in SPELLINGS["mtp_layers"] if model.size(key, 0) > len(cut.mtp)]
    notes += [f"{key} was {model.text[key]}, but the checkpoint holds {len(cut.mtp)} MTP layers" for key in promised]
    return dict.fromkeys(promised, len(cut.mtp))


def _check_destination(source: Path, out: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise AlignError(f"{out}: is inside the source checkpoint, which align never changes")
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise AlignError(f"{out}: already exists; choose a new folder")


def _chosen(what: str, numbers: Sequence[int], count: int) -> list[int]:
    if not count:
        raise AlignError(f"the model has no {what}s")
    if not numbers:
        raise AlignError(f"at least one {what} must be kept")
    if outside := [number for number in numbers if not 0 <= number < count]:
        mtp = "; MTP layers are always kept, so do not list them" if what == "layer" else ""
        raise AlignError(f"there is no {what} {outside[0]}: the model's are 0 to {count - 1}{mtp}")
    return sorted(set(numbers))


def _check_complete(copies: list[Copy], needed: Expected, cut: Cut, source: Path) -> None:
    """By name only, because quantised weights have shapes of their own, and extra tensors for their scales."""
    stack = decoder_stack(needed.shapes, len(cut.layers), source)
    modules = {copy.name.replace(cut.stack, stack, 1).rpartition(".")[0] for copy in copies}
    stacked = {module.partition(".experts.")[0] + ".experts" for module in modules if ".experts." in module}
    for name in needed.shapes:
        module, place = name.rpartition(".")[0], numbered(name)
        layer = place[1] if place and place[0] == stack else None
        if layer is None and (stack != cut.stack or needed.model.text is not needed.model.config):
            continue  # the checkpoint has the decoder under another name, or inside a larger model
        if not {module, module.partition(".experts.")[0] + ".experts"} & modules and module not in stacked:
            origins = dict(enumerate(cut.layers + cut.mtp))
            origin = f", layer {origins[layer]} of the source" if layer in origins else ""
            raise AlignError(f"{source}: the checkpoint does not match its config: the cut would lack {name}{origin}")


def _check_same_layers(before: Expected, after: Expected, cut: Cut, source: Path) -> None:
    """The model that the new config describes is the old one without what was left out."""
    for layer, kind in zip(cut.layers, after.layer_types or (), strict=False):
        if before.layer_types and kind != (was := before.layer_types[layer]):
            raise AlignError(f"{source}: in this cut transformers would turn layer {layer} from {was} into {kind}")
    cut = replace(cut, stack=decoder_stack(before.shapes, before.model.layers or 0, source))
    kept = {
        new: with_rows(shape, len(cut.experts)) if cut.experts and has_expert_rows(name, shape) else shape
        for name, shape in before.shapes.items()
        if (new := cut.rename(name))
    }
    if differing := sorted(name for name in kept | after.shapes if kept.get(name) != after.shapes.get(name)):
        name = differing[0]
        held, needed = (list(each[name]) if name in each else "absent" for each in (kept, after.shapes))
        raise AlignError(
            f"{source}: its config cannot describe this cut: {name} would be {held}, and the model needs it {needed}"
        )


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
