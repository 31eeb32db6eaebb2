"""RoPE, which is usually a function that attention calls for its queries and keys."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from alignment.capture import current
from alignment.capture.recorder import View
from alignment.capture.taps import Scope, Taps
from alignment.dump.dtypes import is_float
from alignment.pairing.scaling import factor_between
from alignment.pairing.sites import Layout, Site
from alignment.patches.registry import wrap

_FUNCTION = re.compile(r"rotary|(^|_)rope($|_)")
_KEY_ARGUMENT = re.compile(r"x?k|key\w*")
_ROUNDING = 0.02  # of a rotation in bfloat16
_FOLLOWED = "_followed_by_align"


def follow_rotations(taps: Taps) -> None:
    """Wrap the functions that are named for it, in the files that define the model's classes."""
    files = {base.__module__ for module in taps.modules.values() for base in type(module).__mro__}
    for source in (sys.modules[file] for file in files & sys.modules.keys() if not re.match(r"(torch|paddle)\.", file)):
        for name, function in list(vars(source).items()):
            if _FUNCTION.search(name) and inspect.isfunction(function):
                follow_rotation(source, name)


def follow_rotation(source: Any, name: str) -> None:
    """The function takes a query and a key, or else is called for the one and then for the other."""
    function = getattr(source, name)
    if hasattr(function, _FOLLOWED):
        return
    second = [*inspect.signature(function).parameters, "", ""][1]
    wrap(source, name)(functools.partial(_rotate, 2 if _KEY_ARGUMENT.fullmatch(second) else 1))
    setattr(getattr(source, name), _FOLLOWED, True)


def _rotate(count: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    session = current.training()
    scope = session.scopes[-1] if session and session.scopes else None
    if not (session and scope) or scope.state.get("rotating") or len(args) < count:
        return original(*args, **kwargs)
    taps, tensors = session.taps_of(scope.module), args[:count]
    if not all(_is_activation(taps, tensor) for tensor in tensors):
        return original(*args, **kwargs)
    turn = scope.state["rotations"] = scope.state.get("rotations", -count) + count
    sites = [_site(taps, scope, turn + number, tensor) for number, tensor in enumerate(tensors)]
    views = [_as_one_head(taps, scope, tensor, site) for tensor, site in zip(tensors, sites, strict=True)]
    given = [_tap(taps, "input", *each) for each in zip(tensors, sites, views, strict=True)]
    scope.state["rotating"] = True  # one such function may call another
    try:
        result = original(*given, *args[count:], **kwargs)
    finally:
        scope.state["rotating"] = False
    rotated = list(result) if isinstance(result, tuple | list) else [result]
    for number, (tensor, site) in enumerate(zip(given, sites, strict=True)):
        if site and number < len(rotated) and getattr(rotated[number], "shape", None) == tensor.shape:
            taps.adapter.leave(tensor, rotated[number])
            site = _in_halves(taps, site, tensor, rotated[number])
            rotated[number] = _tap(taps, "output", rotated[number], site, views[number])
    return tuple(rotated) if isinstance(result, tuple | list) else rotated[0]


def _is_activation(taps: Taps, value: Any) -> bool:
    is_tensor = isinstance(value, taps.adapter.tensor_type)
    return is_tensor and len(value.shape) > 2 and is_float(taps.adapter.dtype(value))


def _site(taps: Taps, scope: Scope, turn: int, tensor: Any) -> Site | None:
    is_indexer = scope.name.endswith(".indexer")
    if turn > 1 or (is_indexer and turn == 0) or scope.repeated:
        return None
    # All heads of latent attention share one key, so each rank has only its own heads' part of that key's gradient.
    shared = turn == 1 and _is_latent(taps, scope)
    flat = bool(taps.recorder.tokens) and tensor.ndim == 3  # packed rows come as `[tokens, heads, width]`
    layout, stack = taps.layout(tensor, by_heads=not (shared or is_indexer), flat=flat), taps.stack
    parts = Layout(layout.select, (), stack.tensor_rank, stack.tensor_size, layout.sequence_axes)
    gradient = parts if shared and not layout.splits else None
    return Site(f"{scope.name}.{'qk'[turn]}_rope", scope.native, layout, gradient, owner=scope.name)


def _is_latent(taps: Taps, scope: Scope) -> bool:
    children = {taps.names.logical(each) for each in taps.modules if each.startswith(f"{scope.native}.")}
    return f"{scope.name}.kv_a_layernorm" in children


def _as_one_head(taps: Taps, scope: Scope, tensor: Any, site: Site | None) -> dict[str, View]:
    """Latent attention may copy its one key to all heads before it rotates it. The copies' gradients add up."""
    if not (site and site.name.endswith(".k_rope") and tensor.ndim == 4 and taps.recorder.active):
        return {}
    shape = tuple(tensor.shape)
    axis = 1 if site.layout.select(np.empty((0, 1, 2, 3))).shape[2] == 1 else 2  # of the heads
    if shape[axis] == 1 or not _is_latent(taps, scope):
        return {}
    values = taps.recorder.values(tensor)
    if not (values == values.take([0], axis)).all():
        return {}
    others = [(0, shape[axis] - 1 if each == axis else 0) for each in range(4)]
    return {
        "view": View(lambda copies: copies.take([0], axis), lambda one: one.repeat(shape[axis], axis)),
        "gradient_view": View(lambda parts: parts.sum(axis, keepdims=True), lambda total: np.pad(total, others)),
    }


def _in_halves(taps: Taps, site: Site, before: Any, after: Any) -> Site:
    """Some stacks keep the channels of a rotated pair interleaved. The dump always has them half-split."""
    if not taps.recorder.active:
        return site
    if site.name not in taps.keeps_pairs:
        taps.keeps_pairs[site.name] = _keeps_pairs(*map(taps.recorder.values, (before, after)))
    if not taps.keeps_pairs[site.name]:
        return site
    layout, gradient = (
        each and replace(each, select=functools.partial(_parted, each.select))
        for each in (site.layout, site.grad_layout)
    )
    return replace(site, layout=layout or site.layout, grad_layout=gradient)


def _keeps_pairs(before: np.ndarray, after: np.ndarray) -> bool:
    """A rotation keeps the length of each pair, up to one common factor. Without any rotation, this cannot be told."""
    if before.shape[-1] % 2 or np.array_equal(before, after):
        return False
    old, new = (np.hypot(each[..., 0::2], each[..., 1::2], dtype=np.float64) for each in (before, after))
    factor = factor_between(new, old)
    return bool(factor and np.abs(new - factor * old).max() <= _ROUNDING * new.max())


def _parted(select: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> np.ndarray:
    moved = select(array)
    return moved.reshape(*moved.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(moved.shape)


def _tap(taps: Taps, kind: str, tensor: Any, site: Site | None, views: dict[str, View]) -> Any:
    return taps.recorder.tap(kind, tensor, site, **views) if site else tensor
