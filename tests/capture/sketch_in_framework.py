"""Run by a framework's interpreter: sketches CPU tensors as the host does, and as an accelerator would.

Then it trains a layer twice, under a full capture and under sketches.
"""

import contextlib
import importlib
import sys
from pathlib import Path

import numpy as np

import alignment
from alignment.capture.recorder import Recorder
from alignment.dump.writer import DumpWriter
from alignment.pairing.sites import Layout, Site
from alignment.spec.capture import Selection

name, folder = sys.argv[1], Path(sys.argv[2])
framework = importlib.import_module(name)
module = importlib.import_module(f"alignment.capture.frameworks.{name}_adapter")
make = getattr(framework, "to_tensor", None) or framework.tensor
values = np.random.default_rng(0).standard_normal((40, 50))
masked = np.where(np.tri(40, 50, dtype=bool), values, -3e38)
arrays = {"double": values, "tiny": values * 1e-200, "masked": masked.astype("f4"), "ids": (9 * values).astype("i8")}
tensors = {key: make(array) for key, array in arrays.items()}
tensors |= {"single": tensors["double"].to(framework.float32), "half": tensors["double"].to(framework.bfloat16)}
tensors["nan"] = make(np.where(values > 2, np.nan, values))

for where in ("full", "host", "device"):
    adapter = getattr(module, f"{name.title()}Adapter")()
    if where == "device":
        adapter.digest = lambda tensor, select: module.device_digest(select(tensor))
    recorder = Recorder(adapter, DumpWriter(folder / where, sketch=where != "full"), Selection())
    with framework.autocast("cpu") if name == "torch" else contextlib.nullcontext():
        for key, tensor in tensors.items():
            recorder.observe("output", tensor, Site(key, key, Layout(lambda array: array.T[::2])))
    recorder.writer.finish({})

for sketch in (False, True):
    (framework.manual_seed if name == "torch" else framework.seed)(0)
    model = framework.nn.Sequential(framework.nn.Linear(50, 50), framework.nn.Tanh())
    if name == "torch":
        optimizer = framework.optim.AdamW(model.parameters())
    else:
        optimizer = framework.optimizer.AdamW(parameters=model.parameters())
    with alignment.capture_model(model, folder / f"trained {sketch}", sketch=sketch):
        for _ in range(2):
            model(tensors["single"]).sum().backward()
            optimizer.step()
