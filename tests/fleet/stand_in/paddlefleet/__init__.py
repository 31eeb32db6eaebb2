"""Stands in for PaddleFleet, which needs a GPU. It has none of PaddleFleet's code, only the same habits.

Every `paddlefleet.X` can be imported. A name in it is that of `parts`, or else an empty class.
"""

import importlib.abc
import importlib.machinery
import sys


def _member(name):
    if name.startswith("__"):
        raise AttributeError(name)
    parts = importlib.import_module("paddlefleet.parts")
    return getattr(parts, name, None) or type(name, (), {})


class _AnyModule(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.startswith("paddlefleet."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = _member


sys.meta_path.append(_AnyModule())
parallel_state = importlib.import_module("paddlefleet.parallel_state")
