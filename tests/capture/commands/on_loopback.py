"""`python on_loopback.py COMMAND...`: run one Torch rank whose rendezvous no other machine can reach.

Left to itself, torch listens on every interface, whatever MASTER_ADDR says.
"""

import os
import socket
import subprocess
import sys

from torch.distributed import TCPStore

listener = socket.create_server(("127.0.0.1", 0))
address, port = listener.getsockname()
store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
sys.exit(subprocess.call(sys.argv[1:]))
