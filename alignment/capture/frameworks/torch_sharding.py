"""Torch's FSDP2, whose parameters are DTensors, and the wrappers whose gradients cannot be seen."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from alignment.capture.slices import Slice
from alignment.errors import AlignError

_REMEDY = "use DistributedDataParallel, `fully_shard` or Megatron's distributed optimizer"
_CLOSED = {"FullyShardedDataParallel", "ShardedDataParallel", "MegatronFSDP", "DeepSpeedEngine"}


def refuse_closed_wrappers(root: torch.nn.Module) -> None:
    for kind in {base for module in root.modules() for base in type(module).__mro__}:
        if kind.__name__ in _CLOSED:
            library = kind.__module__.partition(".")[0]
            raise AlignError(f"cannot capture {library}'s {kind.__name__}, which hides its gradients; {_REMEDY}")


def refuse_hidden_gradients(model: torch.nn.Module, optimized: Iterable[Any]) -> None:
    """For a wrapper that is not known by name. Each gradient would be recorded as zero."""
    shown = (getattr(each, "main_grad", each.grad) for each in model.parameters())
    if all(grad is None for grad in shown) and any(each.grad is not None for each in optimized):
        raise AlignError(
            f"the optimizer steps on gradients of its own, and no parameter of {type(model).__name__} has one in "
            f"`grad` or `main_grad`, so they cannot be recorded; keep them there until the step, or {_REMEDY}"
        )


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def own_part(tensor: Any) -> Any:
    """This rank's rows of a DTensor. Any other tensor is whole."""
    if not is_dtensor(tensor):
        return tensor
    shape, mesh, values = tuple(tensor.shape), tensor.device_mesh, tensor._local_tensor
    start = 0
    if not tensor.placements[-1].is_replicate():  # the last ranks may have fewer rows, or none
        start = math.ceil(shape[0] / mesh.size(mesh.ndim - 1)) * mesh.get_coordinate()[-1] * math.prod(shape[1:])
    return Slice(values if values.numel() else None, shape, start, start + values.numel())


def whole(tensor: Any) -> Any:
    """All ranks have to ask together."""
    return tensor.detach().full_tensor().cpu() if is_dtensor(tensor) else tensor


def convert(root: torch.nn.Module, function: Callable[[Any], Any]) -> None:
    """FSDP2 has views of the weights, and renews them only in `_apply`, which drops a DTensor's attributes."""
    attributes = [(each, dict(vars(each))) for each in root.parameters()]
    root._apply(function)
    for each, own in attributes:
        vars(each).update(own)


class FullyShardedModel:
    """How `fully_shard` has spread a model, if it has."""

    def __init__(self, root: torch.nn.Module) -> None:
        kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        for module in root.modules():
            if isinstance(module, kind):
                module.reshard()  # an evaluation leaves whole copies in the parameters' places
        self.ranks: list[int] = []  # that see different microbatches
        self.shards = 0
        self._places: dict[int, tuple[torch.nn.Module, str]] = {}
        for path, module in root.named_modules():
            for name, tensor in module.named_parameters(recurse=False):
                if is_dtensor(tensor):
                    self._add(f"{path}.{name}".lstrip("."), module, tensor)
                    self._places[id(tensor)] = module, name

    def _add(self, native: str, module: torch.nn.Module, tensor: Any) -> None:
        *outer, last = tensor.placements
        ranks, is_by_rows = tensor.device_mesh.mesh.flatten().tolist(), type(last).__name__ == "Shard" and not last.dim
        is_plain = all(each.is_replicate() for each in outer) and (is_by_rows or last.is_replicate())
        if not (is_plain and hasattr(module, "_is_fsdp_managed_module") and self.ranks in ([], ranks)):
            raise AlignError(
                f"cannot capture {native}, a DTensor placed as {tensor.placements} on ranks {ranks}: only "
                "`fully_shard` along the first axis and over one mesh is known, without tensor or expert parallel"
            )
        self.ranks, self.shards = ranks, max(self.shards, tensor.device_mesh.size(len(outer)) * is_by_rows)

    def gathered(self, tensor: Any) -> Any | None:
        """The whole copy that stands in a parameter's place while its module runs."""
        in_use = getattr(*self._places[id(tensor)]) if id(tensor) in self._places else tensor
        return None if is_dtensor(in_use) or in_use is tensor else in_use
