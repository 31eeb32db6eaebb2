"""Taps on PaddleFormers' modules, where they differ from the project's own blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from alignment.capture.paddle_adapter import through
from alignment.drivers.paddle.taps import TOKENS, Taps
from alignment.patches.registry import wrap


class LibraryTaps(Taps):
    def watch(self, native: str, module: paddle.nn.Layer) -> None:
        if hasattr(module, "gate") and hasattr(module, "experts"):
            self._watch_routing(native, module)
        if not native.endswith((".gate", ".experts")):
            super().watch(native, module)

    def describe(self, native: str, module: paddle.nn.Layer) -> None:
        name, settings = self.names.logical(native), self.recorder.settings
        if hasattr(module, "variance_epsilon"):
            settings[name] = {"eps": module.variance_epsilon}
        elif native.endswith(".self_attn"):
            settings[name] = {
                "softmax_scale": module.scaling,
                "rope_theta": module.config.rope_parameters["rope_theta"],
            }
        elif native.endswith(".gate"):
            settings[name] = {"top_k": module.top_k, "route_scale": module.routed_scaling_factor}

    def _watch_routing(self, native: str, block: paddle.nn.Layer) -> None:
        """The router and the experts see `[tokens, ...]`, and the router gives only the chosen experts' weights."""
        gate, gate_name = block.gate, f"{native}.gate"
        scores, choice = (self.observer(kind, gate_name, TOKENS) for kind in ("scores", "choice"))
        rows: list[int] = []  # the batch and sequence sizes of the call in progress

        def tapped(name: str, flat: paddle.Tensor) -> paddle.Tensor:
            sites = self.sites(name, TOKENS)
            return through(lambda x: self.recorder.tap("output", x, *sites), flat.reshape([*rows, -1])).flatten(0, 1)

        def note_rows(_: Any, inputs: tuple[paddle.Tensor, ...]) -> None:
            rows[:] = inputs[0].shape[:2]

        def tap_weights(_: Any, __: Any, output: tuple[paddle.Tensor, paddle.Tensor]) -> Any:
            indices, weights = output
            places = (indices.unsqueeze(-1) == paddle.arange(gate.n_routed_experts)).astype(weights.dtype)
            dense = tapped(gate_name, (places * weights.unsqueeze(-1)).sum(1))
            return indices, dense.take_along_axis(indices, 1, broadcast=False)

        block.register_forward_pre_hook(note_rows)
        self.recorder.watch(gate, self.sites(gate_name, TOKENS), ())
        gate.register_forward_post_hook(tap_weights)

        @wrap(gate, "get_topk_indices")
        def observe_choice(original: Callable[..., paddle.Tensor], unbiased: paddle.Tensor) -> paddle.Tensor:
            scores((unbiased.detach() + gate.e_score_correction_bias).reshape([*rows, -1]))
            return choice(original(unbiased).reshape([*rows, -1])).flatten(0, 1)

        @wrap(block, "moe")
        def tap_experts(original: Callable[..., paddle.Tensor], *args: paddle.Tensor) -> paddle.Tensor:
            return tapped(f"{native}.experts", original(*args))
