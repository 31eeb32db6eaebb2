"""MoE blocks: the weights that the router gives its chosen experts, and the weighted sum of their results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from alignment.capture.recorder import View
from alignment.capture.taps import Scope, Taps
from alignment.dump.dtypes import is_float
from alignment.pairing.sites import Site
from alignment.patches.registry import wrap


class Router(NamedTuple):
    block: str  # native, like `gate`
    gate: str
    name: str  # the gate's logical name
    experts: int
    has_bias: bool


def find_routers(taps: Taps) -> Iterator[Router]:
    """A module named `gate` or `router`, beside one named `experts`."""
    modules = taps.stack.modules
    for native, gate in taps.modules.items():
        block, _, step = native.rpartition(".")
        beside = any(f"{block}.{each}" in modules for each in ("experts", "grouped_gemm_experts"))
        matrix = next(((name, each) for name, each in gate.named_parameters() if each.ndim == 2), None)
        if step in ("gate", "router") and beside and matrix:
            held = (*modules[block].named_parameters(), *modules[block].named_buffers())
            has_bias = any(name.endswith("_bias") and each.ndim == 1 for name, each in held)
            yield Router(block, native, taps.names.logical(native), min(matrix[1].shape), has_bias)


def follow_router(taps: Taps, router: Router) -> None:
    """Call this before the modules are tapped. A library's own results differ in form, so they are left out."""
    experts = f"{router.block}.experts"
    taps.left_to_roles |= {("output", router.gate), ("input", experts)}
    taps.result_taps[router.gate] = functools.partial(_on_weights, taps, router)
    if method := taps.stack.routed_sum(taps.stack.modules[router.block]):
        taps.left_to_roles.add(("output", experts))
        wrap(*method)(functools.partial(_on_sum, taps, experts))


def _on_sum(taps: Taps, native: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    total = original(*args, **kwargs)
    if taps.session.call_number("output", native):
        return total
    return taps.recorder.tap("output", total, Site(taps.names.logical(native), native, taps.layout(total)))


def _on_weights(taps: Taps, router: Router, scope: Scope, result: Any) -> Any:
    """The dump has a weight for every expert, which is 0 where it was not chosen. A gate that only scores has none."""
    if not isinstance(result, tuple | list) or taps.session.call_number("output", router.gate):
        return result
    dtypes = {
        n: taps.adapter.dtype(each) for n, each in enumerate(result) if isinstance(each, taps.adapter.tensor_type)
    }
    floats = [n for n, dtype in dtypes.items() if is_float(dtype) and result[n].ndim > 1]
    pairs = [(n, m) for n in floats for m in dtypes if "int" in dtypes[m] and result[m].shape == result[n].shape]
    view = None
    if pairs and not taps.stack.dense_routing:
        at, beside = min(pairs, key=lambda pair: abs(pair[0] - pair[1]))
        view = _spread(np.array(taps.recorder.values(result[beside])), router.experts) if taps.recorder.active else None
    elif dense := [n for n in floats if result[n].shape[-1] == router.experts]:
        at = dense[0]
    else:
        return result
    experts = taps.names.logical(f"{router.block}.experts")
    site = Site(router.name, router.gate, taps.layout(result[at]), consumer=experts)
    weights = taps.recorder.tap("output", result[at], site, view=view, gradient_view=view)
    return type(result)([*result[:at], weights, *result[at + 1 :]])


def _spread(indices: np.ndarray, experts: int) -> View:
    def show(values: np.ndarray) -> np.ndarray:
        dense = np.zeros((*values.shape[:-1], experts), values.dtype)
        np.put_along_axis(dense, indices, values, -1)
        return dense

    return View(show, lambda dense: np.take_along_axis(dense, indices, -1))
