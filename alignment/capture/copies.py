"""A copy or pickle of a captured model, such as for a weight average, gets none of its taps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from alignment.patches.registry import wrap

_MARK = "_is_align_tap"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_forward_post_hooks")


def marked(function: Callable[..., Any]) -> Callable[..., Any]:
    setattr(function, _MARK, True)
    return function


def _without_taps(original: Callable[[Any], Any], module: Any) -> Any:
    state = dict(original(module))
    forward: Any = state.get("forward")
    if hasattr(forward, _MARK):
        state["forward"] = forward.__wrapped__
        if getattr(forward.__wrapped__, "__func__", None) is type(module).forward:
            del state["forward"]
    for table in _HOOK_TABLES:
        ours = {number for number, hook in state.get(table, {}).items() if hasattr(hook, _MARK)}
        for name in [name for name in state if name.startswith(table)] if ours else ():  # and the hooks' flags
            state[name] = state[name].copy()
            for number in ours:
                state[name].pop(number, None)
    return state


@functools.cache
def leave_taps_behind(base: type) -> None:
    """`base` is the framework's class of modules."""
    if "__getstate__" in vars(base):
        wrap(base, "__getstate__")(_without_taps)
