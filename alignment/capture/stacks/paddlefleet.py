"""PaddleFleet. It needs a GPU, so this is tested only on a stand-in that is built from Paddle's own pipeline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from alignment.capture import follower
from alignment.capture.adapter import Adapter, Call
from alignment.capture.frameworks.paddle_stack import PaddleStack, hybrid_groups
from alignment.capture.taps import Scope, Taps
from alignment.errors import AlignError
from alignment.pairing.sites import BATCH_FIRST, Site
from alignment.patches.fused_norms import rms_norm_in_float64

if TYPE_CHECKING:
    from alignment.capture.session import Session

_MTP = (
    "with MTP, PaddleFleet's rows are longer and its layers pass all depths as one tensor: "
    "compare this run only with another on PaddleFleet, or set num_nextn_predict_layers to 0"
)
_FUSED = "fused_linear_ce_loss_chunk hides the logits and the token losses, so they were not recorded"
_IN_PARTS = "cannot capture token losses that PaddleFleet computes in parts; set loss_subbatch_sequence_length to -1"


class FleetNamed(PaddleStack):
    """A model with PaddleFleet's names."""

    name_map = "paddlefleet"
    priority = 1  # PaddleFormers derives some of its models from PaddleFleet's
    untapped = r"(core_attention|\.embedding)$"


class PaddleFleetStack(FleetNamed):
    def __init__(self, root: Any, model: Any, adapter: Adapter) -> None:
        super().__init__(root, model, adapter)
        if groups := hybrid_groups():
            self.tensor_rank = groups.get_model_parallel_rank()
            self.tensor_size = groups.get_model_parallel_world_size()
        self.sequence_first = bool(getattr(self.config, "sequence_parallel", False))
        self.sequence_parallel = self.sequence_first and self.tensor_size > 1
        names = self.renumbered()
        self._heads = [each for each in self.modules if names.get(each, each).endswith(("lm_head", "shared_head"))]
        self._is_fused = self._is_on("fused_linear_ce_loss_chunk")

    def _is_on(self, key: str) -> bool:
        return (getattr(self.config, key, None) or 0) > 0

    @property
    def merges(self) -> bool:
        return self.tensor_size == 1 and super().merges

    def lift(self) -> list[str]:
        rms_norm_in_float64()
        return super().lift()

    def rows(self, call: Call) -> tuple[int, ...]:
        given = call[0][0] if call[0] else None
        if not isinstance(given, Mapping) or "hidden_states" not in given:
            return ()
        first, second = given["hidden_states"].shape[:2]
        return (second, first * self.tensor_size) if self.sequence_first else (first, second)

    def taps(self, kind: str, native: str) -> bool:
        """A head makes its logits batch-first again, so `attach` taps those. A fused one returns none."""
        return not ((self.sequence_first or self._is_fused) and kind == "output" and native in self._heads)

    def attach(self, session: Session, taps: Taps) -> None:
        for head in self._heads if self.sequence_first and not self._is_fused else ():
            taps.result_taps[head] = functools.partial(_on_logits, taps)
        if self._is_on("num_nextn_predict_layers"):
            session.note(_MTP)
        if self._is_fused:
            session.note(_FUSED)
        elif self._is_on("loss_subbatch_sequence_length"):
            raise AlignError(_IN_PARTS)
        # The pipeline keeps its losses in a plain list, and calls them after the model has returned.
        for loss in (*getattr(self.model, "_loss_fn", ()), *self.modules.values()):
            if callable(function := getattr(loss, "loss_func", None)):
                vars(loss)["loss_func"] = functools.partial(_token_losses, loss, function)


def _on_logits(taps: Taps, scope: Scope, result: Any) -> Any:
    site = Site(scope.name, scope.native, BATCH_FIRST, consumer="loss")
    return taps.with_main(lambda logits: taps.recorder.tap("output", logits, site), result)


def _token_losses(loss: Any, function: Callable[[Any, Any], Any], logits: Any, labels: Any) -> Any:
    """`loss_func` is Paddle's cross-entropy, or in accuracy mode one of PaddleFleet's own."""
    if not (session := follower.session_of_loss("paddle", logits, labels)):
        return function(logits, labels)
    ignored = getattr(loss, "ignored_index", -100)
    return session.objective.cross_entropy(
        lambda given, _: function(logits, given), labels, ignored, "none", masked_later=True
    )


STACK = PaddleFleetStack
