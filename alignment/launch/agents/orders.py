"""What the harness tells the agents of one node, and where they answer."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

# Orders travel in the environment: a command may hold a secret, which belongs in no file.
ORDERS = "ALIGN_ORDERS"
ARGUMENT_DEFAULTS = "ALIGN_ARGUMENT_DEFAULTS"
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Orders:
    command: list[str]  # what each rank runs
    framework: str | None  # None for a user's command, which starts its own ranks
    device: str
    log_dir: str
    address: str
    port: int
    ranks_per_node: int = 1
    nodes: int = 1
    node: int = 0

    @property
    def world_size(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def mailbox(self) -> Path:
        """Files are the one channel that every launcher, container and node shares with the harness."""
        return Path(self.log_dir, f".launch-{self.port}")

    @property
    def stack_request(self) -> Path:
        return self.mailbox / "stacks"

    def events(self, rank: int) -> Path:
        return self.mailbox / f"events.{rank}"

    def log(self, rank: int) -> Path:
        return Path(self.log_dir, f"workerlog.{rank}")

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def received(cls) -> Orders:
        return cls(**json.loads(os.environ[ORDERS]))
