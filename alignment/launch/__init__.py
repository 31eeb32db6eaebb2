"""Interpreters, environments and processes: everything between a job and its running ranks.

A side's variables come from these layers, and later ones win:

- shell: everything inherited; in a container, only the passthrough list.
- platform: the profile's `env`; its `defaults` and OMP_NUM_THREADS=1, unless the shell has them. See platforms/. On
  `cuda`, the environment's own cuDNN goes first on LD_LIBRARY_PATH. A detected platform gives way to `cpu` for a side
  that runs on the CPU, and a chosen one does not.
- backend: WANDB_DIR is the run directory, gloo and NCCL use `lo` on one node, a CPU side sees no GPU, and another job's
  rank variables are removed. See variables.yaml.
- determinism, from the same files; tuning; the case's `launch.env`, then `sides.NAME.env`; each hook; and `--env`.

A note says when a later layer changes a determinism or accuracy variable. A command gets those of both frameworks. A
side's interpreter needs no install of `align`: a folder with only a link to our package goes first on its path. A
framework is asked for GPUs only if the platform's device files exist.

When a rank fails, the message names the rank that went first, not those that lost a peer, with its last log lines. If
only a lost peer has been reported, the cause is awaited for up to 30 s. The others then get SIGTERM, and SIGKILL 3 s
later. Each launch holds a port of its own from the system, so concurrent runs cannot collide.
"""
