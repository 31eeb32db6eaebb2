"""Following a loop on Megatron-Core."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.optimizer import optimizer as optimizers

from alignment.attach import follower
from alignment.attach.session import Session
from alignment.attach.subject import Parameters, architecture_of
from alignment.attach.torch_hooks import TorchSubject
from alignment.drivers.megatron.schedule import Pass, observe_passes
from alignment.pairing.sites import BATCH_FIRST, Site
from alignment.patches.registry import patch, wrap
from alignment.reference.architecture import Architecture, mtp_loss_name
from alignment.spec.job import IGNORED_LABEL

_SHARDED = (
    "parameter gradients and master weights were left out: the distributed optimizer spreads them over the "
    "data-parallel ranks; set use_distributed_optimizer to false to record them"
)


def is_megatron(model: torch.nn.Module) -> bool:
    return isinstance(model, LanguageModule)


@patch
def follow_megatron() -> None:
    """Its optimizers clip inside their step, and its schedules interleave the passes of several microbatches."""
    for kind in (optimizers.ChainedOptimizer, optimizers.MixedPrecisionOptimizer, optimizers.FP32Optimizer):
        wrap(kind, "step")(_step)
    observe_passes(_follow_pass)


def _step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    session = follower.current()
    if session and isinstance(session.subject, MegatronSubject) and optimizer.config.use_distributed_optimizer:
        session.subject.sharded = parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1
        if session.subject.sharded:
            session.note(_SHARDED)
    return follower.step(original, optimizer, *args, **kwargs)


@contextlib.contextmanager
def _follow_pass(current: Pass) -> Iterator[None]:
    if current.direction == "forward" or (session := follower.training()) is None:
        yield
        return
    session.move_to(current.microbatch)
    with session.backward():
        yield


class MegatronSubject(TorchSubject):
    chunked = True
    sharded = False

    def __init__(self, model: torch.nn.Module, *, mapped: bool) -> None:
        super().__init__(model, mapped=mapped)
        self.stage = parallel_state.get_pipeline_model_parallel_rank()
        self.data_rank = parallel_state.get_data_parallel_rank()
        self.data_size = parallel_state.get_data_parallel_world_size()
        self.indexer_loss = bool(getattr(model.config, "dsa_indexer_loss_coeff", 0))

    @property
    def merges(self) -> bool:
        return self.world_size == 1 or self.architecture is not None

    @property
    def _mtp_layers(self) -> int:
        config = self.model.config
        return getattr(config, "mtp_unroll_steps", None) or getattr(config, "mtp_num_layers", None) or 0

    def _architecture(self) -> Architecture | None:
        """The backend's taps are for mcore-bridge's model of local modules, with whole sequences and whole experts."""
        config = self.model.config
        classes = {base.__module__ for module in self.model.modules() for base in type(module).__mro__}
        if any("transformer_engine" in name or name.startswith("peft.") for name in classes):
            return None
        if config.context_parallel_size > 1 or (config.num_moe_experts and config.expert_tensor_parallel_size > 1):
            return None
        return architecture_of(getattr(config, "hf_config", None), self._mtp_layers)

    def attach_known(self, session: Session) -> Parameters:
        from alignment.drivers.megatron.names import Names
        from alignment.drivers.megatron.taps import attach_taps

        attach_taps(self.model, session.recorder)
        return Names(self.model).parameters()

    def prepare(self, session: Session) -> None:
        """The loss function is called for each MTP layer, and then for the decoder."""
        names = itertools.cycle([*map(mtp_loss_name, range(self._mtp_layers)), "loss"])
        wrap(self.model, "compute_language_model_loss")(functools.partial(self._loss, session, names))

    def _loss(self, session: Session, names: Iterator[str], original: Any, labels: Any, logits: Any) -> torch.Tensor:
        name, per_token = next(names), original(labels, logits)
        if session.recorder.paused:
            return per_token
        if not self.architecture:
            site = Site(f"{name}.per_token", "compute_language_model_loss", BATCH_FIRST)
            per_token = session.recorder.tap("output", per_token.masked_fill(labels == IGNORED_LABEL, 0), site)
        return session.losses.main(per_token, labels, IGNORED_LABEL) if name == "loss" else per_token

    def renumbered(self) -> Mapping[str, str]:
        config, modules = self.model.config, dict(self.model.named_modules())
        held = (config.num_moe_experts or 0) // config.expert_model_parallel_size
        first = held * parallel_state.get_expert_model_parallel_rank()

        def layer(found: re.Match[str]) -> str:
            earlier = config.num_layers if found[1] == "mtp" else 0
            return f"{found[1]}.layers.{earlier + modules[found[0]].layer_number - 1}"

        def renumber(name: str) -> str:
            name = re.sub(r"^(decoder|mtp)\.layers\.\d+", layer, name)
            expert = r"(\.local_experts\.|\.experts\.linear_fc[12]\.(?:weight|bias))(\d+)"
            return re.sub(expert, lambda found: f"{found[1]}{first + int(found[2])}", name)

        return {name: renumber(name) for name in (*modules, *dict(self.tensors()))}

    def gradient(self, tensor: Any) -> Any | None:
        return None if self.sharded else super().gradient(tensor)

    def master(self, tensor: Any, optimizer: Any) -> Any:
        master = getattr(tensor, "main_param", None)
        return tensor if master is None or self.sharded else master.view(tensor.shape)

    def sum_over_data_ranks(self, values: list[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device=next(self.model.parameters()).device)
        torch.distributed.all_reduce(totals, group=parallel_state.get_data_parallel_group())
        return totals.tolist()

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        names = ("weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "clip_grad")
        return {"lr": optimizer.param_groups[0]["lr"], **{name: getattr(optimizer.config, name) for name in names}}

    def optimized(self, optimizer: Any) -> Iterable[Any]:
        return ()

    def facts(self) -> dict[str, Any]:
        config = self.model.config
        sizes = (config.tensor_model_parallel_size, config.pipeline_model_parallel_size, self.data_size)
        parallel = dict(zip(("tp", "pp", "dp"), sizes, strict=True)) | {"ep": config.expert_model_parallel_size}
        return super().facts() | {"parallel": parallel | {"sp": config.sequence_parallel}}
