"""Importing this imports all that a job on the CPU needs, and changes nothing that depends on the job."""

from alignment.drivers import torch_runtime
from alignment.patches.megatron import stack

with torch_runtime.importing():
    stack.prepare(device="cpu", accurate=False)  # without these patches the libraries fail to import
    from alignment.drivers.swift_sft import workflow  # noqa: F401
