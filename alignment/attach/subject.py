"""What a session needs to know of the model that it follows. Each framework fills this in."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from alignment.capture.adapter import Adapter, Transform
from alignment.pairing.sites import Site
from alignment.reference.architecture import FAMILIES, Architecture

if TYPE_CHECKING:
    from alignment.attach.session import Session

Parameters = list[tuple[Any, list[Site]]]


class Subject(abc.ABC):
    framework: str
    adapter: Adapter
    tensor_type: type
    rank, world_size, stage = 0, 1, 0
    data_rank, data_size = 0, 1  # among the ranks that see different microbatches, where `merges`
    chunked = False  # whether a rank may hold several models, which are stretches of one pipeline
    indexer_loss = False

    def __init__(self, model: Any, *, mapped: bool) -> None:
        """`mapped` asks for taps through a name map even where the model has taps of its own."""
        self.model = model
        self.architecture = None if mapped else self._architecture()

    @property
    def merges(self) -> bool:
        """Whether it is known where each rank's pieces lie in the whole tensors."""
        return self.world_size == 1

    @abc.abstractmethod
    def _architecture(self) -> Architecture | None:
        """None unless a backend's own taps fit this model."""

    @abc.abstractmethod
    def attach_known(self, session: Session) -> Parameters:
        """Put the backend's taps on the model."""

    def prepare(self, session: Session) -> None:  # noqa: B027  (most models need nothing)
        """Called last, however the model was tapped."""

    @abc.abstractmethod
    def lift(self) -> None: ...

    @abc.abstractmethod
    def modules(self) -> Iterable[tuple[str, Any]]: ...

    @abc.abstractmethod
    def hook(self, module: Any, before: Transform | None, after: Transform | None) -> None:
        """Like the adapter's, but the transforms are given tensors only."""

    def renumbered(self) -> Mapping[str, str]:
        """Names with the whole model's layer and expert numbers, for those that have this rank's own."""
        return {}

    def first_expert(self, native: str, count: int) -> int:
        """The number of the first of the `count` experts that are stacked in a parameter."""
        return 0

    def is_transposed(self, native: str) -> bool:
        """Whether the framework itself says that a parameter is stored `[in, out]`."""
        return False

    def tensors(self) -> Iterable[tuple[str, Any]]:
        """Every parameter, and each router's bias."""
        yield from self.model.named_parameters()
        for name, buffer in self.model.named_buffers():
            if Architecture.is_buffer(name) or name.endswith(".expert_bias"):
                yield name, buffer

    @abc.abstractmethod
    def is_training(self) -> bool: ...

    @abc.abstractmethod
    def as_int64(self, tensor: Any) -> Any | None:
        """None for a tensor that does not hold integers."""

    @abc.abstractmethod
    def gradient(self, tensor: Any) -> Any | None:
        """Zeros where the step has left none; None for a tensor that is not trained."""

    def master(self, tensor: Any, optimizer: Any) -> Any:
        return tensor

    def sum_over_data_ranks(self, values: list[float]) -> list[float]:
        return values

    @abc.abstractmethod
    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        """Under the names of a case's `train` section; `lr` is this step's."""

    def optimized(self, optimizer: Any) -> Iterable[Any]:
        """The tensors that the optimizer updates, unless they are known to be the model's own."""
        return ()

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """For the dump's provenance."""


def architecture_of(config: Any, mtp_layers: int = 0) -> Architecture | None:
    """From a library's live config. Its trainer, not its checkpoint, decides how many MTP layers there are."""
    if getattr(config, "model_type", None) not in FAMILIES:
        return None
    fields = config.to_dict() | {"model_type": config.model_type, "num_nextn_predict_layers": mtp_layers}
    return Architecture(fields, type(config).__name__)
