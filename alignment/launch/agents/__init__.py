"""Programs that run beside or inside a trainer: in its interpreter, its container, or on another node.

They use only the standard library and the framework, and run on Python 3.10. From the outside in:

    allocated gives Docker only the GPUs of a Slurm job
    keeper    owns the process tree, and ends it when the harness goes
    node      starts this node's ranks through the framework's launcher
    rank      keeps one rank's log, and records how it ended
    trainer   prepares the rank's interpreter, then runs the worker or the user's script

Under the fork executor the same roles are played by forked processes:

    parent    imports the framework once (preload), under a keeper of its own, and forks a node for each launch
    forked    is that node's keeper and launcher, and forks its ranks and their trainers
"""
