"""`python trainer.py (SCRIPT | -m MODULE) ARGUMENT...`: prepare the interpreter, then run the program untouched."""

from __future__ import annotations

import argparse
import faulthandler
import functools
import json
import os
import runpy
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from alignment.launch.agents import loopback
from alignment.launch.agents.orders import ARGUMENT_DEFAULTS, Orders


def supply_argument_defaults() -> None:
    """For a fork that reads an argument which its parser does not define. One that it does define is left alone."""
    if not (defaults := json.loads(os.environ.get(ARGUMENT_DEFAULTS, "{}"))):
        return
    parse = argparse.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def parse_with_defaults(*args: Any, **kwargs: Any) -> Any:
        parsed, rest = parse(*args, **kwargs)
        for name, value in defaults.items():
            vars(parsed).setdefault(name, value)
        return parsed, rest

    argparse.ArgumentParser.parse_known_args = parse_with_defaults  # type: ignore[method-assign]


def _serves_store(orders: Orders) -> bool:
    """Under torchrun it is the launcher that serves, and no rank."""
    if orders.framework == "torch":
        return orders.world_size == 1
    return orders.framework == "paddle" and orders.nodes == 1 and os.environ.get("PADDLE_TRAINER_ID") == "0"


def run(listener: socket.socket | None) -> None:
    """Run the program that `sys.argv` names. The rank that is to serve the rendezvous store has a `listener`."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    if listener and Orders.received().framework == "torch":
        loopback.open_torch_store(listener)
    elif listener and Orders.received().world_size > 1:
        loopback.open_paddle_store(listener)
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    supply_argument_defaults()
    orders = Orders.received()
    run(loopback.listen(orders.port) if _serves_store(orders) else None)


if __name__ == "__main__":
    main()
