"""Taps on a model's modules: the main input and output of each, and what their roles add."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from alignment.capture.adapter import Call, Transform
from alignment.capture.parameters import Names
from alignment.capture.tokens import Tokens
from alignment.dump.dtypes import is_float
from alignment.errors import AlignError
from alignment.pairing.naming import Part, whole
from alignment.pairing.sites import Layout, Site, Split

if TYPE_CHECKING:
    from alignment.capture.roles.routers import Router
    from alignment.capture.session import Session

_MAIN = "hidden_states"
# One expert sees tokens in an order of its stack's own, and each library cuts a LoRA linear up in its own way.
_WITHIN = re.compile(r"(^|\.)((grouped_gemm_)?experts\.|grouped_gemm_experts$|lora_|base_layer)")


@dataclasses.dataclass
class Scope:
    """A call of a module that has not returned yet."""

    native: str
    name: str
    module: Any
    repeated: bool  # it has been called before in this microbatch
    given: Any = None  # its main input
    is_tapped: bool = False
    state: dict[str, Any] = dataclasses.field(default_factory=dict)  # for roles


def _of_part(select: Transform, part: Part, array: np.ndarray) -> np.ndarray:
    moved = select(array)
    return part(moved, axis=moved.ndim - 1)


def _starts_in_place(module: Any) -> bool:
    first = next(iter(module.children()), None)
    return getattr(module, "inplace", False) is True or (first is not None and _starts_in_place(first))


class Taps:
    def __init__(self, session: Session, names: Names) -> None:
        self.session, self.recorder, self.names, self.stack = session, session.recorder, names, names.stack
        self.adapter, self.tokens = self.stack.adapter, Tokens(self.stack, names.naming.map.sequence_first)
        self.of_library = self.stack.is_library
        self.left_to_roles: set[tuple[str, str]] = set()  # (kind, native)
        self.result_taps: dict[str, Callable[[Scope, Any], Any]] = {}  # by native; each gets the module's whole result
        self.routers: dict[str, Router] = {}  # by the native names of the gate and of its block
        self.keeps_pairs: dict[str, bool] = {}  # by RoPE tap: whether its result has pairs side by side
        self.modules = dict(self._chosen())

    def _chosen(self) -> Iterator[tuple[str, Any]]:
        """Libraries agree on what a module with parameters computes. A model of no library is tapped throughout."""
        natives: dict[str, str] = {}
        for native, module in self.stack.modules.items():
            name = self.names.logical(native)
            apart = name == "model" or _WITHIN.search(native) or re.search(self.stack.untapped, native)
            holds = any(True for _ in module.parameters()) or name == "lm_head"
            is_scripted = type(module).__module__.startswith("torch.jit.")  # it takes no hooks
            if not native or is_scripted or (self.of_library and (apart or not holds)):
                continue
            other = natives.get(name)
            if other and not native.startswith(f"{other}.") and self._is_listed(name):
                raise AlignError(f"the name map gives both {other} and {native} the name {name}")
            natives[name] = native  # of two that are nested, the inner one has the name
        return ((native, self.stack.modules[native]) for native in natives.values())

    def _is_listed(self, name: str, *kinds: str) -> bool:
        patterns = {"input": self.names.naming.map.inputs, "output": self.names.naming.map.outputs}
        return any(re.search(patterns[kind] or "", name) for kind in kinds or patterns)

    def attach(self) -> None:
        for native, module in self.modules.items():
            self.watch(native, module)
        if self.names.naming.map.inputs is not None or self.names.naming.map.outputs is not None:
            self.session.note("activations were recorded only at the modules that the name map lists")

    def watch(self, native: str, module: Any, owner: str | None = None) -> None:
        name, scopes = self.names.logical(native), self.session.scopes
        first = next(iter(inspect.signature(type(module).forward.__get__(module)).parameters), _MAIN)
        on_input, on_output = (self._tap(kind, native, module, owner) for kind in ("input", "output"))

        in_place = not self.of_library and _starts_in_place(module)

        def before(call: Call) -> Call:
            scopes.append(scope := Scope(native, name, module, bool(self.session.call_number("call", native))))

            def enter(tensor: Any) -> Any:
                scope.given = on_input(tensor)
                scope.is_tapped = scope.given is not tensor or not self.adapter.all_input_gradients
                return scope.given

            args, kwargs = call
            key = _MAIN if _MAIN in kwargs else first
            main = args[0] if args else kwargs.get(key)
            # The caller may count on a change in place, which a tap's tensor or a copy of a list would keep from it.
            if not self.of_library and (type(main) is list or in_place):
                return call
            if not self.of_library and isinstance(main, self.adapter.tensor_type):
                new = enter(main)  # in each place where it is given, since attention asks whether its query is its key
                named = {name: new if each is main else each for name, each in kwargs.items()}
                return tuple(new if each is main else each for each in args), named
            if args:
                return self.with_main(enter, args), kwargs
            return args, (kwargs | {key: self.with_main(enter, main)} if key in kwargs else kwargs)

        def after(result: Any) -> Any:
            while (scope := scopes.pop()).module is not module:  # a child raised, and its parent caught that
                pass

            def leave(tensor: Any) -> Any:
                if scope.is_tapped:
                    rest = result[1:] if type(result) in (tuple, list) and not self.of_library else ()
                    others = (each for each in rest if isinstance(each, self.adapter.tensor_type))
                    self.adapter.leave(scope.given, tensor, *others)
                return on_output(tensor)

            result = self.with_main(leave, result)
            return self.result_taps[native](scope, result) if native in self.result_taps else result

        self.adapter.hook(module, before, after)

    def with_main(self, transform: Transform, value: Any) -> Any:
        """`value`, with its main tensor passed through `transform`: itself, its first member, or its hidden states."""
        if isinstance(value, self.adapter.tensor_type):
            return transform(value)
        if type(value) in (tuple, list) and value:
            first = self.with_main(transform, value[0])
            return value if first is value[0] else type(value)([first, *value[1:]])
        if type(value) is dict and _MAIN in value:
            main = self.with_main(transform, value[_MAIN])
            return value if main is value[_MAIN] else value | {_MAIN: main}
        return value

    def layout(self, tensor: Any, *, by_heads: bool = False, flat: bool = False) -> Layout:
        """`by_heads` says that each tensor-parallel rank has its own heads or channels."""
        layout = self.tokens.layout(tensor, flat=flat)
        if not by_heads or self.stack.tensor_size == 1:
            return layout
        share = Split(2 if layout.sequence_axes else tensor.ndim - 1, self.stack.tensor_rank, self.stack.tensor_size)
        return dataclasses.replace(layout, splits=(*layout.splits, share))

    def _tap(self, kind: str, native: str, module: Any, owner: str | None) -> Transform:
        name = self.names.logical(native)
        parts = self.names.naming.parts(name)
        if kind == "input":  # a fused linear has no input gradient for each of its parts
            parts = {} if self.of_library and len(parts) > 1 else {name: whole}
        parts = {each: part for each, part in parts.items() if self._is_listed(each, kind)}
        if not parts or (kind, native) in self.left_to_roles or not self.stack.taps(kind, native):
            return lambda tensor: tensor
        sharded, earlier = self.stack.sharded_side(module) == kind, self.stack.earlier_calls(native)

        def tap(tensor: Any) -> Any:
            dtype = self.adapter.dtype(tensor)
            if dtype.startswith("complex") or (self.of_library and not is_float(dtype)):
                return tensor
            call = self.session.call_number(kind, native) + earlier
            if not self.recorder.active:
                return self.adapter.idle(tensor)
            by_heads = sharded or (tensor.ndim == 4 and not name.endswith(".k_rope"))
            by_shape = self.of_library or self.recorder.tokens
            layout = self.layout(tensor, by_heads=by_heads) if by_shape else self.tokens.as_stated(tensor)
            return self.recorder.tap(kind, tensor, *self._sites(parts, native, layout, call, owner))

        return tap

    def _sites(
        self, parts: dict[str, Part], native: str, layout: Layout, call: int, owner: str | None
    ) -> Sequence[Site]:
        sites = []
        for each, part in parts.items():
            calls = self.stack.calls(each)
            name, consumer = calls[call] if call < len(calls) else (f"{each}#{call + 1}", None)
            select = layout.select if part is whole else functools.partial(_of_part, layout.select, part)
            sites.append(Site(name, native, dataclasses.replace(layout, select=select), owner=owner, consumer=consumer))
        return sites
