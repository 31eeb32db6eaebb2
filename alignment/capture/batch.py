"""The batch, as the model is given it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from alignment.capture.adapter import Call
from alignment.capture.recorder import AS_IT_IS, Recorder, View
from alignment.capture.stack import Stack
from alignment.dump.dtypes import is_float
from alignment.pairing.sites import BATCH_FIRST, Site

_IDS, _MASK = "input_ids", "attention_mask"


def fields_of(stack: Stack, call: Call) -> dict[str, Any]:
    """The integer tensors among a model's arguments that are part of a batch. The first argument counts as the ids."""
    args, kwargs = call
    given = dict(args[0]) if args and isinstance(args[0], Mapping) else dict(zip(_names(stack), args, strict=False))
    given.update(kwargs)
    if args and type(args[0]) is tuple:
        given.update(stack.named_inputs(args[0]))
    elif args and not isinstance(args[0], Mapping):
        given.setdefault(_IDS, args[0])
    adapter = stack.adapter
    wanted = (_IDS, *["labels"] * stack.takes_shifted_labels, "position_ids", _MASK)
    tensors = {name: given[name] for name in wanted if isinstance(given.get(name), adapter.tensor_type)}
    fields = {name: tensor for name, tensor in tensors.items() if not is_float(adapter.dtype(tensor))}
    return {name: tensor for name, tensor in fields.items() if name == _IDS or tensor.ndim == 2}


def _names(stack: Stack) -> list[str]:
    parameters = inspect.signature(type(stack.root).forward.__get__(stack.root)).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def record_batch(recorder: Recorder, fields: dict[str, Any], call: Call, batches: str) -> Call:
    """Returns the arguments to carry on with. `batches` is a case's file of them, or empty."""
    shape, pinned = tuple(next(iter(fields.values())).shape), {}
    for name, tensor in fields.items():
        is_shared = (len(tensor), *shape[1:]) == (1, *tensor.shape[1:])  # one row of positions stands for all
        view = (
            View(functools.partial(np.broadcast_to, shape=shape), lambda values: values[:1]) if is_shared else AS_IT_IS
        )
        pinned[id(tensor)] = recorder.observe("batch", tensor, Site(name, name, BATCH_FIRST), view=view)
    if batches and _IDS in fields and _MASK not in fields and recorder.active:
        _record_padding(recorder, fields[_IDS], batches)

    def replaced(value: Any) -> Any:
        if type(value) is dict and any(pinned.get(id(each), each) is not each for each in value.values()):
            return {name: pinned.get(id(each), each) for name, each in value.items()}
        if type(value) is tuple and any(pinned.get(id(each), each) is not each for each in value):
            return tuple(pinned.get(id(each), each) for each in value)
        return pinned.get(id(value), value)

    return tuple(map(replaced, call[0])), replaced(call[1])


def _record_padding(recorder: Recorder, ids: Any, batches: str) -> None:
    """A causal model need not be told of padding, but a diagnosis uses it. The case's file says where it begins."""
    with np.load(batches) as stored:
        if f"lengths/{recorder.step}" not in stored:
            return
        known, lengths = (stored[f"{name}/{recorder.step}"] for name in (_IDS, "lengths"))
    micro, values, tokens = recorder.micro or 0, recorder.values(ids), recorder.tokens
    if micro >= len(known) or values.ndim != 2:
        return
    rows, positions = (tokens.rows, tokens.positions) if tokens else np.indices(values.shape)
    if rows.max() + 1 != known.shape[1]:
        return
    real = (positions >= 0) & (positions < lengths[micro][rows])
    if np.array_equal(values[real], known[micro][rows[real], positions[real]]):
        recorder.observe("batch", ids, Site(_MASK, _MASK, BATCH_FIRST), view=View(lambda _: real))
