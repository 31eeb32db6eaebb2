"""The project's own Paddle model, which has PaddleFleet's names, and its own optimizer."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from alignment.capture.adapter import Adapter, Call
from alignment.capture.roles.choices import observe_positions
from alignment.capture.roles.rotary import follow_rotation
from alignment.capture.stacks.paddlefleet import FleetNamed
from alignment.capture.taps import Taps
from alignment.pairing.sites import BATCH_FIRST, Site, Split
from alignment.reference.model import attention
from alignment.reference.model.balance import AuxiliaryLoss
from alignment.reference.model.losses import LanguageLoss, Losses, TokenLoss, Unfinished
from alignment.reference.pipeline import Pipeline
from alignment.spec.job import IGNORED_LABEL
from alignment.spec.model import mtp_loss_name, tokens_ahead

if TYPE_CHECKING:
    from alignment.capture.session import Session


class ReferenceStack(FleetNamed):
    backpropagates_sums = takes_shifted_labels = dense_routing = True

    def __init__(self, root: Any, model: Any, adapter: Adapter) -> None:
        super().__init__(root, model.own_part if isinstance(model, Pipeline) else model, adapter)
        mesh = self.model.mesh
        self.data_rank, self.data_size = mesh.dp.rank, mesh.dp.size
        self.tensor_rank, self.tensor_size, self.sequence_parallel = mesh.tp.rank, mesh.tp.size, mesh.sequence_parallel

    def shard(self, native: str, tensor: Any) -> Split | None:
        is_split = getattr(tensor, "is_distributed", False)
        return Split(tensor.split_axis, self.tensor_rank, self.tensor_size) if is_split else None

    def sharded_side(self, module: Any) -> str | None:
        share, decoder = self.shard("", getattr(module, "weight", None)), self.model.model
        if share is None or module is getattr(decoder.embedding, "embed_tokens", None):
            return None
        return "output" if share.axis == 1 or module is decoder.lm_head else "input"

    def calls(self, name: str) -> list[tuple[str, str | None]]:
        """Each MTP layer calls the embedding and the head again, after the decoder."""
        layers = [f"model.layers.{self.model.model.depth + depth}" for depth in range(self.model.mtp_depth)]
        if name == "model.embed_tokens":
            return [(f"{each}.embed_tokens", None) for each in ["model"] * (self.stage == 0) + layers]
        heads = [(f"{layer}.shared_head.head", mtp_loss_name(depth)) for depth, layer in enumerate(layers)]
        return [*super().calls(name), *heads * (name == "lm_head")]

    def looks_ahead(self) -> dict[str, int]:
        return tokens_ahead(self.model.model.depth, self.model.mtp_depth)

    def attach(self, session: Session, taps: Taps) -> None:
        follow_rotation(attention, "rotate_leading")
        for native, module in self.modules.items():
            name = taps.names.logical(native)
            if isinstance(module, attention.LatentAttention):
                taps.watch(f"{native}.q_rope", module.q_rope, owner=name)
                taps.watch(f"{native}.k_rope", module.k_rope, owner=name)
                if isinstance(core := module.core_attention, attention.SparseAttention):
                    self.adapter.hook(core.mask, functools.partial(_on_mask, taps, name, native), None)
            elif isinstance(module, attention.Indexer):
                taps.watch(f"{native}.k_rope", module.k_rope, owner=name)
                if module.loss is not None:
                    self.adapter.hook(module.loss, None, functools.partial(_on_term, session, f"{name}.loss"))
            elif isinstance(module, AuxiliaryLoss):
                self.adapter.hook(module, None, functools.partial(_on_auxiliary, session))
            elif isinstance(module, LanguageLoss):
                _follow_loss(session, native, module)
        self.adapter.hook(self.model, None, functools.partial(_on_losses, session))


def _on_mask(taps: Taps, name: str, native: str, call: Call) -> Call:
    (choice, *others), kwargs = call
    return (observe_positions(taps, choice, name, native), *others), kwargs


def _on_term(session: Session, name: str, value: Any) -> None:
    session.objective.term(name, value)


def _on_auxiliary(session: Session, value: Any) -> None:
    session.objective.auxiliary(value)


def _on_losses(session: Session, losses: Losses | Unfinished) -> None:
    if not isinstance(losses, Unfinished):
        session.objective.report(losses.main.total)


def _follow_loss(session: Session, name: str, loss: LanguageLoss) -> None:
    recorder, given = session.recorder, list[Any]()

    def on_call(call: Call) -> Call:
        given[:] = call[0]
        return call

    def on_tokens(per_token: Any) -> Any:
        per_token = recorder.tap(
            "output", per_token, Site(f"{name}.per_token", f"{name}.per_token", BATCH_FIRST, owner=name)
        )
        if name == "loss":
            session.objective.main(per_token, recorder.values(given[1]) != IGNORED_LABEL, per_token)
        return per_token

    def on_total(result: TokenLoss) -> None:
        session.objective.term(name, result.total.detach() / max(result.labels, 1))

    recorder.adapter.hook(loss.per_token, on_call, on_tokens)
    if name != "loss":
        recorder.adapter.hook(loss, None, on_total)


STACK = ReferenceStack
