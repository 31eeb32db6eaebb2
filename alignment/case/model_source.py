"""The `model` section: a checkpoint, and the config.json that each side sees."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment.case.library import Transformers
from alignment.case.schema import Case
from alignment.case.tiny import miniatures, write_tiny_weights
from alignment.dump.checkpoint import INDEX, WEIGHTS, open_checkpoint, weight_files
from alignment.dump.model import Shape
from alignment.errors import AlignError, did_you_mean
from alignment.files import read_json_object, write_atomic
from alignment.reference.architecture import Architecture
from alignment.spec.backends import BACKENDS
from alignment.spec.model import ModelConfig

_MTP_KEY, _MTP_ALIAS = "num_nextn_predict_layers", "mtp_num_layers"
# Keys that a case may add although neither its checkpoint nor any miniature has them.
_OPTIONAL_KEYS = {"rope_scaling", "rope_parameters", "indexer_types", "index_topk_pattern", "rotary_dim", _MTP_ALIAS}
_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "chat_template.jinja")
_SMALL_FILES = (".json", ".jinja", ".txt", ".py", ".model", ".tiktoken")


@dataclass(frozen=True)
class ModelSource:
    config: dict[str, Any]  # with the case's overrides, but no side's
    library: Transformers
    folder: Path | None = None  # None for a tiny model
    seed: int = 0
    shapes: dict[str, Shape] = field(default_factory=dict)  # of a tiny model
    tables: dict[str, Any] = field(default_factory=dict)  # the values of its tensors of whole numbers
    spare_ids: int = 0  # at the end of its vocabulary, which batches leave unused

    def tensors(self) -> dict[str, Shape]:
        """The names and shapes in the checkpoint, with those that training skips."""
        return self._stored if self.folder else self.shapes

    @functools.cached_property
    def _stored(self) -> dict[str, Shape]:
        assert self.folder
        return {name: tensor.shape for name, tensor in open_checkpoint(self.folder).items()}

    def write_weights(self, folder: Path) -> Path:
        """The folder that holds the weights. A tiny model's are generated into `folder`."""
        if self.folder:
            return self.folder
        model = ModelConfig(self.config)
        tied = bool(model.tied) and model.model_type not in miniatures()  # whose weights are fixed by baselines
        write_tiny_weights(self.shapes, self.seed, folder / WEIGHTS, self.tables, tied=tied)
        return folder

    def config_with(self, overrides: dict[str, Any], prefix: str) -> dict[str, Any]:
        """A side's config. If it has fewer layers than the checkpoint, its lists by layer end where it does."""
        model = ModelConfig(_override(self.config, overrides, self.library, prefix), self.library.where)
        layers = model.layers
        listed = {key: value for key, value in model.text.items() if key.endswith("layer_types") and value}
        longer = {key: value for key, value in listed.items() if isinstance(value, list) and len(value) > (layers or 0)}
        return model.with_keys({key: value[:layers] for key, value in longer.items()})


def model_source(case: Case, where: object) -> ModelSource | None:
    if case.model is None:
        return None
    on_torch = [side for side in case.sides.values() if side.backend and BACKENDS[side.backend].framework == "torch"]
    library = Transformers(where, next((side.python for side in on_torch if side.python), None))
    overrides = dict(case.model)
    path, tiny, seed = overrides.pop("path", None), overrides.pop("tiny", None), overrides.pop("seed", 0)
    if type(seed) is not int:
        raise AlignError(f"{where}: model.seed must be a whole number, found {seed!r}")
    if path is not None:
        folder = find_checkpoint(str(path), f"{where}: model.path")
        config = _fold_mtp_alias(read_json_object(folder / "config.json"), folder / "config.json")
        return ModelSource(_override(config, overrides, library, "model."), library, folder)
    if not isinstance(tiny, str):
        raise AlignError(f"{where}: model needs `path`, or `tiny` as a model type such as qwen3_moe; found {tiny!r}")
    if tiny in miniatures():
        config = _override(miniatures()[tiny], overrides, library, "model.")
        return ModelSource(config, library, seed=seed, shapes=_written_out_shapes(config, library))
    answer = library.ask("miniature", tiny, tiny, _fold_mtp_alias(overrides, where))
    _check_overrides({}, overrides, {*answer["keys"], _MTP_KEY, _MTP_ALIAS}, where, "model.")
    return ModelSource(answer["config"], library, None, seed, _shapes(answer), answer["tables"], answer["spare_ids"])


def recipe_model(name: str, where: object) -> ModelSource:
    """The checkpoint that a recipe names, as it is."""
    folder = find_checkpoint(name, where)
    return ModelSource(read_json_object(folder / "config.json"), Transformers(where, None), folder)


def _shapes(answer: dict[str, Any]) -> dict[str, Shape]:
    return {name: tuple(shape) for name, shape in answer["shapes"].items()}


def _written_out_shapes(config: dict[str, Any], library: Transformers) -> dict[str, Shape]:
    """The reference model's tensors, unless the config has been given something that only transformers knows."""
    model = Architecture(config, library.where)
    plain_queries = model.family.latent_attention and config["q_lora_rank"] is None
    if config.keys() <= _usual_keys() and not plain_queries:
        return model.tensors()
    shapes = _shapes(library.ask("describe", model.model_type, config))
    if not model.mtp_layers:
        return shapes
    without_mtp = Architecture(config | {_MTP_KEY: 0}).tensors()  # transformers builds no MTP layer
    return shapes | {name: shape for name, shape in model.tensors().items() if name not in without_mtp}


def _usual_keys() -> set[str]:
    return {*_OPTIONAL_KEYS, *(key for tiny in miniatures().values() for key in tiny)}


def _override(config: dict[str, Any], overrides: dict[str, Any], library: Transformers, prefix: str) -> dict[str, Any]:
    """A key goes to `text_config` where there is one, unless only the outer config has it."""
    if not overrides:
        return config
    model, where = ModelConfig(config, library.where), library.where
    known = {*config, *model.text, _MTP_KEY, _MTP_ALIAS}
    if model.model_type in miniatures():
        known |= _usual_keys()
    if not overrides.keys() <= known:
        known |= library.keys(model.model_type) or _usual_keys()
    _check_overrides(config | model.text, overrides, known, where, prefix)
    overrides = _fold_mtp_alias(overrides, where)
    outer = {key: value for key, value in overrides.items() if key in config}
    inner = {key: value for key, value in overrides.items() if key in model.text or key not in config}
    if "rope_theta" in inner and isinstance(rope := (model.text | inner).get("rope_parameters"), dict):
        inner["rope_parameters"] = rope | {"rope_theta": inner["rope_theta"]}
    return model.with_keys(inner) | ({} if model.text is config else outer)


def _check_overrides(
    config: dict[str, Any], overrides: dict[str, Any], known: Collection[str], where: object, prefix: str
) -> None:
    for key, value in overrides.items():
        if key not in known:
            raise AlignError(f"{where}: unknown key {prefix}{key}{did_you_mean(key, known)}")
        if isinstance(value, float) and not math.isfinite(value):
            raise AlignError(f"{where}: {prefix}{key} must be a finite number, found {value!r}")
        if isinstance(config.get(key), int | float) and not isinstance(value, int | float | None):
            raise AlignError(f"{where}: {prefix}{key} must be like {json.dumps(config[key])}, found {value!r}")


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
        raise AlignError(
            f"{where} {name} is not a folder, and could not be downloaded from the hub: {reason}"
        ) from None


def check_weights(model: Architecture, weights: Path) -> None:
    """Refuse a checkpoint that does not fill the reference model exactly."""
    stored, needed = open_checkpoint(weights), model.tensors()
    if missing := [name for name in needed if name not in stored]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise AlignError(f"{weights}: the checkpoint lacks the tensor {missing[0]}{more}")
    for name, tensor in stored.items():
        if name in needed and tensor.shape != needed[name]:
            raise AlignError(f"{weights}: {name} is {list(tensor.shape)}, but the config needs {list(needed[name])}")
        if name not in needed and not model.why_skipped(name):
            raise AlignError(f"{weights}: the model has no place for the checkpoint's tensor {name}")


def link_checkpoint(weights: Path, config: dict[str, Any], folder: Path) -> None:
    """A side's view of the checkpoint. Some loaders write into their folder, so none is given the user's own."""
    write_atomic(folder / "config.json", json.dumps(config, indent=1))
    extras = [path for pattern in (INDEX, *_TOKENIZER_FILES) for path in weights.glob(pattern) if path.is_file()]
    for path in extras:
        write_atomic(folder / path.name, path.read_bytes())
    for path in weight_files(weights):
        (folder / path.name).symlink_to(path.absolute())


def copy_small_files(source: Path, folder: Path) -> None:
    """A library's own command also reads a model's other files: its tokenizer, templates and code."""
    for path in source.iterdir():
        is_small = path.suffix in _SMALL_FILES or path.name.startswith("tokenizer")
        if is_small and path.is_file() and path.name != INDEX and not (folder / path.name).exists():
            write_atomic(folder / path.name, path.read_bytes())
