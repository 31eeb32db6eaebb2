"""The order in which a model's taps are attached."""

from __future__ import annotations

from alignment.capture.roles.choices import follow_choices
from alignment.capture.roles.rotary import follow_rotations
from alignment.capture.roles.routers import find_routers, follow_router
from alignment.capture.roles.settings import settings_of
from alignment.capture.taps import Taps


def attach_taps(taps: Taps) -> None:
    for router in find_routers(taps):
        taps.routers |= {router.block: router, router.gate: router}
        if taps.of_library:
            follow_router(taps, router)
    for native, module in taps.modules.items():
        name = taps.names.logical(native)
        if settings := settings_of(name, module):
            taps.session.settings[name] = settings
        if taps.of_library and name.endswith(".indexer"):  # what it gives is its choice
            taps.left_to_roles |= {("input", native), ("output", native)}
    taps.attach()
    follow_choices(taps)
    follow_rotations(taps)
