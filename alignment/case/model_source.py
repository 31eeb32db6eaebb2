"""The `model` section: a checkpoint, and the config.json that each side sees."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.case.tiny import miniatures, write_tiny_weights
from alignment.dump.checkpoint import INDEX, WEIGHTS, open_checkpoint, weight_files
from alignment.errors import AlignError, did_you_mean
from alignment.files import read_json_object, write_atomic
from alignment.reference.architecture import Architecture

_MTP_KEY, _MTP_ALIAS = "num_nextn_predict_layers", "mtp_num_layers"
# Keys that a case may add although neither its checkpoint nor any miniature has them.
_OPTIONAL_KEYS = {"rope_scaling", "rope_parameters", "indexer_types", "index_topk_pattern", "rotary_dim", _MTP_ALIAS}
_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True)
class ModelSource:
    config: dict[str, Any]  # with the case's overrides, but no side's
    folder: Path | None  # None for a tiny model
    seed: int = 0

    def write_weights(self, folder: Path) -> Path:
        """The folder that holds the weights. A tiny model's are generated into `folder`."""
        if self.folder:
            return self.folder
        write_tiny_weights(Architecture(self.config), self.seed, folder / WEIGHTS)
        return folder


def model_source(section: dict[str, Any], where: object) -> ModelSource:
    overrides = dict(section)
    path, tiny, seed = overrides.pop("path", None), overrides.pop("tiny", None), overrides.pop("seed", 0)
    if type(seed) is not int:
        raise AlignError(f"{where}: model.seed must be a whole number, found {seed!r}")
    if path is not None:
        folder = find_checkpoint(str(path), f"{where}: model.path")
        config = _fold_mtp_alias(read_json_object(folder / "config.json"), folder / "config.json")
        return ModelSource(override_config(config, overrides, where, "model."), folder)
    known = miniatures()
    if not isinstance(tiny, str) or tiny not in known:
        raise AlignError(f"{where}: model needs `path`, or `tiny` as one of {', '.join(known)}; found {tiny!r}")
    return ModelSource(override_config(known[tiny], overrides, where, "model."), None, seed)


def override_config(config: dict[str, Any], overrides: dict[str, Any], where: object, prefix: str) -> dict[str, Any]:
    known = {*config, *_OPTIONAL_KEYS, *(key for tiny in miniatures().values() for key in tiny)}
    for key, value in overrides.items():
        if key not in known:
            raise AlignError(f"{where}: unknown key {prefix}{key}{did_you_mean(key, known)}")
        is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        if isinstance(config.get(key), int | float) and not (is_number or value is None):
            raise AlignError(f"{where}: {prefix}{key} must be like {json.dumps(config[key])}, found {value!r}")
    merged = config | _fold_mtp_alias(overrides, where)
    if "rope_theta" in overrides and isinstance(merged.get("rope_parameters"), dict):
        merged["rope_parameters"] = merged["rope_parameters"] | {"rope_theta": overrides["rope_theta"]}
    return merged


def _fold_mtp_alias(config: dict[str, Any], where: object) -> dict[str, Any]:
    config = dict(config)
    if _MTP_ALIAS in config:
        depth = config.pop(_MTP_ALIAS) or 0
        if (config.setdefault(_MTP_KEY, depth) or 0) != depth:
            raise AlignError(
                f"{where}: {_MTP_ALIAS} ({depth}) conflicts with its alias {_MTP_KEY} ({config[_MTP_KEY]})"
            )
    return config


def find_checkpoint(name: str, where: object) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise AlignError(f"{where} {name} is neither a folder nor a hub name like owner/model")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*", *_TOKENIZER_FILES]))
    except Exception as error:  # the client raises its own errors, its HTTP library's, and the system's
        reason = str(error).strip().partition("\n")[0]
        raise AlignError(f"{where} {name} is no folder, and the hub did not give it: {reason}") from None


def check_weights(model: Architecture, weights: Path) -> dict[str, str]:
    """Refuse a checkpoint that does not fill the model exactly. Returns the tensors that are skipped, with reasons."""
    stored, needed = open_checkpoint(weights), model.tensors()
    if missing := [name for name in needed if name not in stored]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise AlignError(f"{weights}: the checkpoint lacks the tensor {missing[0]}{more}")
    skipped = {}
    for name, tensor in stored.items():
        if name in needed and tensor.shape != needed[name]:
            raise AlignError(f"{weights}: {name} is {list(tensor.shape)}, but the config needs {list(needed[name])}")
        if name not in needed:
            if not (reason := model.why_skipped(name)):
                raise AlignError(f"{weights}: the model has no place for the checkpoint's tensor {name}")
            skipped[name] = reason
    return skipped


def link_checkpoint(weights: Path, config: dict[str, Any], folder: Path) -> None:
    """A side's view of the checkpoint. Some loaders write into their folder, so none is given the user's own."""
    write_atomic(folder / "config.json", json.dumps(config, indent=1))
    extras = [path for pattern in (INDEX, *_TOKENIZER_FILES) for path in weights.glob(pattern) if path.is_file()]
    for path in extras:
        write_atomic(folder / path.name, path.read_bytes())
    for path in weight_files(weights):
        (folder / path.name).symlink_to(path.absolute())
