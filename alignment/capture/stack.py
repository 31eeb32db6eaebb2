"""What a session needs to know of the library that built a model: how it holds gradients, shards and losses.

Each framework has a plain stack, for a model of no library. `stacks` derives the libraries' from those.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from alignment.capture.adapter import Adapter, Call
from alignment.capture.stages import Stages
from alignment.pairing.sites import Split
from alignment.spec.token_map import WHOLE_ROWS, Document

if TYPE_CHECKING:
    from alignment.capture.session import Session
    from alignment.capture.taps import Taps


class Stack(abc.ABC):
    framework: str
    name_map = ""  # a bundled map, if it has one
    priority = 0  # decides where a model derives from several libraries
    untapped = "(?!)"  # a pattern for the model's own names of modules that no other stack has
    chunked = False  # whether a rank may hold several models, which are stretches of one pipeline
    backpropagates_sums = False  # whether a counted token's loss is meant to have gradient 1
    takes_shifted_labels = False  # whether the model is given the labels as its loss gets them
    follows_cross_entropy = True  # whether the loss is a call of the framework's own function
    dense_routing = False  # whether a router's weights have an entry for every expert

    rank, world_size = 0, 1
    stage, stage_count = 0, 1  # of a pipeline
    stages: Stages | None = None  # where they can tell each other what only one of them sees
    data_rank, data_size = 0, 1  # among the ranks that see different microbatches
    tensor_rank, tensor_size = 0, 1
    sequence_parallel = False
    context = WHOLE_ROWS  # this rank's share of the tokens
    sequence_first = False  # of its activations, unless a name map says

    def __init__(self, root: Any, model: Any, adapter: Adapter) -> None:
        """The trainer calls `root`. Names start at `model`, which is the same unless LoRA wraps it."""
        self.root, self.model, self.adapter = root, model, adapter
        self.modules = adapter.modules(model)

    @classmethod
    def fits(cls, model: Any) -> bool:
        return True

    @property
    def is_library(self) -> bool:
        return type(self).__module__.startswith("alignment.capture.stacks.")

    @property
    def merges(self) -> bool:
        """Whether it is known where each rank's pieces lie in the whole tensors."""
        return self.world_size == self.data_size * self.tensor_size * self.stage_count

    @property
    def config(self) -> Any:
        return getattr(self.model, "config", None)

    def attach(self, session: Session, taps: Taps) -> None:  # noqa: B027  (most stacks need nothing)
        """Add what only this stack has. Called after all other taps are in place."""

    def lift(self) -> list[str]:
        """Returns the constants that keep their float32 rounding."""
        return self.adapter.lift_model(self.model)

    def statistics(self) -> Mapping[str, Any]:
        """Running statistics that the framework lists among the parameters. They count as buffers."""
        return {}

    def renumbered(self) -> Mapping[str, str]:
        """Names with the whole model's layer and expert numbers, for those that have this rank's own."""
        return {}

    def first_expert(self, native: str, count: int) -> int:
        """The number of the first of the `count` experts that are stacked in a parameter."""
        return 0

    def shard(self, native: str, tensor: Any) -> Split | None:
        """This rank's share of a parameter under tensor parallel."""
        return None

    def sharded_side(self, module: Any) -> str | None:
        """`input` or `output`, for a linear of which a rank may hold only some channels there."""
        return None

    def taps(self, kind: str, native: str) -> bool:
        """False if the module's input or output is not the same quantity as under that name in other stacks."""
        return True

    def calls(self, name: str) -> list[tuple[str, str | None]]:
        """The name of each call of a module in a microbatch, and the loss that it feeds, if any."""
        return [(name, "loss" if self.is_library and name == "lm_head" else None)]

    def routed_sum(self, block: Any) -> tuple[Any, str] | None:
        """The method that returns the weighted sum of an MoE block's experts, if that is not their own `forward`."""
        return None

    def rows(self, call: Call) -> tuple[int, ...]:
        """The microbatch's rows and length, for a pipeline stage that is given no token ids."""
        return ()

    def documents(self, call: Call) -> list[list[Document]] | None:
        """Those in each whole row, if the call says that the rows are packed in another way than by their positions."""
        return None

    def of_context_ranks(self, *numbers: float) -> np.ndarray:
        """A row for each context-parallel rank. All of them have to call this."""
        return np.array([numbers])

    def looks_ahead(self) -> Mapping[str, int]:
        """By module, how many later tokens it is given with each token, as in multi-token prediction."""
        return {}

    def virtual_stage(self, chunk: int) -> int:
        """The place among all stages of the pipeline of the call that is given this `chunk_id`."""
        return self.stage

    def earlier_calls(self, native: str) -> int:
        """How often earlier stages call their copies of a module in a microbatch."""
        return 0

    def named_inputs(self, members: tuple[Any, ...]) -> Mapping[str, Any]:
        """The fields of the batch, for a model that is given them as one tuple."""
        return {}

    def find_shards(self, optimizer: Any) -> int:
        """Called as each step begins. Returns the number of ranks that the optimizer is sharded over, or 0.

        From then on, each method that returns a parameter's weight or gradient may return this rank's `Slice` of it.
        """
        return 0

    def weight(self, tensor: Any) -> Any:
        """What the model holds of a parameter between two steps."""
        return tensor

    def gathered(self, tensor: Any) -> Any | None:
        """A whole copy of a sharded parameter, if the forward pass that is beginning has made one already."""
        return None

    def whole(self, tensor: Any) -> Any:
        """All of a parameter as the model holds it, for pairing by value. Every rank asks in the same order."""
        return tensor

    def updated(self, tensor: Any, optimizer: Any) -> Any:
        """A parameter after the step's update."""
        return self.master(tensor, optimizer)

    def applied_gradient(self, tensor: Any) -> Any | None:
        """The gradient that the optimizer's kernel is about to use."""
        return self.gradient(tensor)

    @abc.abstractmethod
    def is_transposed(self, native: str) -> bool | None:
        """Whether a parameter is stored `[in, out]`; None unless the framework itself says."""

    @abc.abstractmethod
    def is_training(self) -> bool: ...

    @abc.abstractmethod
    def gradient(self, tensor: Any) -> Any | None:
        """Of a trained parameter. Zeros where the step has left none."""

    @abc.abstractmethod
    def master(self, tensor: Any, optimizer: Any) -> Any: ...

    def tell_earlier_stages(self, step: int, micro: int | None, scale: float) -> bool:
        """Pass on the factor that a pipeline's last stage has found on a microbatch's loss, if that can be done."""
        if self.stages:
            self.stages.tell("scale", step, micro, scale)
        return self.stages is not None

    @abc.abstractmethod
    def sum_over_ranks(self, values: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        """Under the names of a case's `train` section; `lr` is this step's."""

    @abc.abstractmethod
    def learning_rate(self, optimizer: Any, rate: float) -> contextlib.AbstractContextManager[None]:
        """Makes the optimizer use another rate meanwhile."""

    @abc.abstractmethod
    def steps_taken(self, optimizer: Any) -> int:
        """By the optimizer's own state; 0 for one that does not count."""

    def moments(self, tensors: Sequence[Any], optimizer: Any) -> Iterable[tuple[Any, Any]] | None:
        """Adam's two for each parameter, shaped like its master weight. None for any other optimizer."""
        return None

    @abc.abstractmethod
    def optimized(self, optimizer: Any) -> Iterable[Any]:
        """The tensors that the optimizer updates, unless they are known to be the model's own."""

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """For the dump's provenance."""
