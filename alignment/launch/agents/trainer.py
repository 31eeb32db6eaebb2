"""`python trainer.py (SCRIPT | -m MODULE) ARGUMENT...`: prepare the interpreter, then run the program untouched."""

from __future__ import annotations

import argparse
import faulthandler
import functools
import json
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import Any

from alignment.launch.agents import loopback
from alignment.launch.agents.orders import ARGUMENT_DEFAULTS, Orders


def supply_argument_defaults(defaults: dict[str, Any]) -> None:
    """For a fork that reads an argument which its parser does not define. One that it does define is left alone."""
    parse = argparse.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def parse_with_defaults(*args: Any, **kwargs: Any) -> Any:
        parsed, rest = parse(*args, **kwargs)
        for name, value in defaults.items():
            vars(parsed).setdefault(name, value)
        return parsed, rest

    argparse.ArgumentParser.parse_known_args = parse_with_defaults  # type: ignore[method-assign]


def _open_store(orders: Orders) -> None:
    """The stores that a rank serves itself. Under torchrun it is the launcher that serves."""
    if orders.framework == "torch" and orders.world_size == 1:
        loopback.open_torch_store(orders.port)
    elif orders.framework == "paddle" and orders.nodes == 1 and os.environ.get("PADDLE_TRAINER_ID") == "0":
        loopback.open_paddle_store(orders.port)


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    if defaults := json.loads(os.environ.get(ARGUMENT_DEFAULTS, "{}")):
        supply_argument_defaults(defaults)
    _open_store(Orders.received())
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
