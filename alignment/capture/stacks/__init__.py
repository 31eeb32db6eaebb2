"""One file for each library, named after the package that its models derive from. It defines `STACK`."""

from __future__ import annotations

import importlib
import pkgutil

from alignment.capture.stack import Stack


def stack_for(model: object, plain: type[Stack]) -> type[Stack]:
    """The stack of the library that a model belongs to, or else `plain`."""
    known = {each.name for each in pkgutil.iter_modules(__path__)}
    packages = {base.__module__.removeprefix("alignment.").partition(".")[0] for base in type(model).__mro__}
    found = [importlib.import_module(f"{__name__}.{name}").STACK for name in sorted(packages & known)]
    return max((each for each in found if each.fits(model)), key=lambda each: each.priority, default=plain)
