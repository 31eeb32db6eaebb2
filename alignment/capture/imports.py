"""Acting when a trainer imports a library, without importing it for a process that never would."""

from __future__ import annotations

import copy
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


def before_import(names: Sequence[str], action: Callable[[], object]) -> None:
    """Call `action` once, before the first of these modules is imported. It may import them itself."""
    sys.meta_path.insert(0, _Trigger(names, action))


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
    else:
        before_import([name], lambda: (importlib.import_module(name), action()))


class _Trigger(MetaPathFinder, Loader):
    """Removes itself at the first import, which then starts again and runs as usual."""

    def __init__(self, names: Sequence[str], action: Callable[[], object]) -> None:
        self._names, self._action = names, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        # Libraries ask whether, and where, a package is installed. They get the true answer.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := copy.copy(finder.find_spec(name, path, target)):
                spec.loader = self
                return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()
        importlib.import_module(module.__name__)
