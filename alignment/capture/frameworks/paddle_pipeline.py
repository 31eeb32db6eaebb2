"""Paddle's `PipelineLayer`: which part of the whole model a rank has, and what its layers are called there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

from alignment.capture.stages import Stages


def whole_names(model: Any, natives: Iterable[str]) -> dict[str, str]:
    """A pipeline numbers its layers. A library keeps a table of its parameters' names, and its modules' follow."""
    if getattr(model, "_pp_to_single_mapping", {}) is None:
        model._set_pipeline_name_mapping()
    if not hasattr(model, "_pp_to_single_mapping"):
        return _without_chunks(natives) if isinstance(model, PipelineLayer) and _chunks(model) > 1 else {}
    names = {}
    for staged, single in model._pp_to_single_mapping.items():
        names[staged] = single
        while "." in staged and "." in single and staged.rpartition(".")[2] == single.rpartition(".")[2]:
            staged, single = staged.rpartition(".")[0], single.rpartition(".")[0]
            names[staged] = single
    return names


def shared_weights(pipeline: PipelineLayer, names: Mapping[str, str], stages: Stages) -> dict[str, str]:
    """A later stage's copy of a shared weight takes the name that the first gives it, as a tied weight has one name."""
    natives = {id(tensor): native for native, tensor in pipeline.named_parameters()}
    shared = (each for each in pipeline._layers_desc if isinstance(each, SharedLayerDesc))
    copies = {}
    for key, attribute in {(each.layer_name, name) for each in shared for name in each.shared_weight_attr}:
        layer = pipeline.shared_layers[key] if key in pipeline.shared_layers else None  # noqa: SIM401 (it has no `get`)
        if not (native := natives.get(id(getattr(layer, attribute, None)))):
            continue
        topic = f"shared/{key}/{attribute}"
        if pipeline._stage_id == min(_stages_of(pipeline, key)):
            stages.tell(topic, 0, None, names.get(native, native))
        elif first := stages.heard(topic, 0, None):
            copies[native] = first
    return copies


def _stages_of(pipeline: PipelineLayer, key: str) -> list[int]:
    """The stage of each use of a shared layer."""
    return [
        pipeline.get_stage_from_index(index)
        for index, layer in enumerate(pipeline._layers_desc)
        if isinstance(layer, SharedLayerDesc) and layer.layer_name == key
    ]


def _chunks(pipeline: PipelineLayer) -> int:
    return len(getattr(pipeline, "_model_chunks", [pipeline]))


def _without_chunks(natives: Iterable[str]) -> dict[str, str]:
    """A virtual stage is named after its first layer, and counts its own layers from 0."""
    steps = {native: native.split(".") for native in natives}
    return {
        native: ".".join([str(int(path[0]) + int(path[1])), *path[2:]])
        for native, path in steps.items()
        if len(path) > 1 and path[0].isdecimal() and path[1].isdecimal()
    }


def virtual_stage(pipeline: PipelineLayer, chunk: int) -> int:
    stage, stages = pipeline._stage_id, pipeline._num_stages
    is_way_back = chunk and getattr(pipeline, "_use_dualpipev", False)
    return int(2 * stages - 1 - stage if is_way_back else chunk * stages + stage)


def earlier_uses(pipeline: PipelineLayer, native: str) -> int:
    """How often a shared layer is listed before this rank's first use of it."""
    kind, _, rest = native.partition(".")
    if kind != "shared_layers" or hasattr(pipeline, "_pp_to_single_mapping"):  # that gives each use its own name
        return 0
    stages = _stages_of(pipeline, rest.partition(".")[0])
    return stages.index(pipeline._stage_id) if stages else 0
