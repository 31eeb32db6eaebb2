"""Start this node's ranks: directly when there is only one, else through the framework's own launcher."""

from __future__ import annotations

import os
import runpy
import socket
import sys
from pathlib import Path

from alignment.launch.agents import loopback, rank
from alignment.launch.agents.orders import LOOPBACK, Orders

LAUNCHERS = {"torch": "torch.distributed.run", "paddle": "paddle.distributed.launch"}


def _torchrun_arguments(orders: Orders) -> list[str]:
    return [
        f"--nnodes={orders.nodes}",
        f"--node-rank={orders.node}",
        f"--nproc-per-node={orders.ranks_per_node}",
        f"--master-addr={orders.address}",
        f"--master-port={orders.port}",
    ]


def _paddle_arguments(orders: Orders) -> list[str]:
    # The launcher writes each rank's whole environment, secrets included, to envlog.N in its log folder.
    logs = Path(os.environ["ALIGN_SCRATCH"])
    for local_rank in range(orders.ranks_per_node):
        (logs / f"envlog.{local_rank}").symlink_to(os.devnull)
    if orders.device == "cpu":
        # It wants a visible device for each rank once the variable exists, and takes an empty value for one device.
        os.environ.update(CUDA_VISIBLE_DEVICES=",".join(["-1"] * orders.ranks_per_node), PADDLE_DISTRI_BACKEND="gloo")
    arguments = [f"--nproc_per_node={orders.ranks_per_node}", f"--log_dir={logs}"]
    if orders.nodes == 1:
        return [*arguments, f"--host={LOOPBACK}", f"--ips={LOOPBACK}", f"--start_port={orders.port}"]
    master = socket.gethostbyname(orders.address)  # the launcher knows that it is the master by comparing numbers
    host = [f"--host={master}"] if orders.node == 0 else []
    return [*arguments, *host, f"--master={master}:{orders.port}", f"--nnodes={orders.nodes}", f"--rank={orders.node}"]


def main() -> int:
    orders = Orders.received()
    if orders.framework is None or orders.world_size == 1:
        os.environ.update(orders.rank_variables(0))
        return rank.main()
    if orders.framework == "torch" and orders.nodes == 1:
        loopback.open_torch_store(loopback.listen(orders.port))
    arguments = _torchrun_arguments(orders) if orders.framework == "torch" else _paddle_arguments(orders)
    sys.argv[1:] = [*arguments, rank.__file__]
    runpy.run_module(LAUNCHERS[orders.framework], run_name="__main__", alter_sys=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
