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
# All that `Orders.rank_variables` may set.
RANK_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("PADDLE_MASTER", "PADDLE_NNODES", "PADDLE_DISTRI_BACKEND", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_CURRENT_ENDPOINT"),
    *("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"),
    *("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"),
)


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

    def rank_variables(self, rank: int) -> dict[str, str]:
        """What a launcher would tell a rank, where none runs: to a lone rank, or to one that is forked on the CPU."""
        number, size = str(rank), str(self.world_size)
        master = {"MASTER_ADDR": self.address, "MASTER_PORT": str(self.port)}
        if self.framework is None:
            return master
        if self.framework == "torch":
            return master | {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        if self.world_size == 1:
            return {}
        endpoints = [f"{self.address}:{self.port + each}" for each in range(self.world_size)]  # only the first listens
        return {
            "PADDLE_MASTER": endpoints[0],
            "PADDLE_NNODES": "1",
            "PADDLE_DISTRI_BACKEND": "gloo",
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            **{f"PADDLE_{name}": number for name in ("TRAINER_ID", "GLOBAL_RANK", "LOCAL_RANK", "RANK_IN_NODE")},
            **{f"PADDLE_{name}": size for name in ("TRAINERS_NUM", "GLOBAL_SIZE", "LOCAL_SIZE")},
        }

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def received(cls) -> Orders:
        return cls(**json.loads(os.environ[ORDERS]))
