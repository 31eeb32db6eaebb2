"""The `launch` section of a case: where and how its workers start."""

from __future__ import annotations

from alignment.validation import Strict


class LaunchOptions(Strict):
    platform: str = "auto"
    env: dict[str, str] = {}
