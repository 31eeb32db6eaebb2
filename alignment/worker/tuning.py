"""`train.frozen` and `train.lora`. Both use the checkpoint's names, which are found as a capture finds them."""

from __future__ import annotations

import importlib
import zlib
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from alignment.capture.lora import is_adapter
from alignment.capture.parameters import Names, Parameter, placed_parameters
from alignment.capture.stack import Stack
from alignment.dump.checkpoint import open_checkpoint
from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import Key
from alignment.dump.model import Shape, Tensor
from alignment.errors import AlignError
from alignment.pairing.filling import fill
from alignment.pairing.pairer import Pairer
from alignment.spec.backends import BACKENDS
from alignment.spec.job import Job, Lora

_SIZE_OF_B = 0.05


def tune(job: Job, model: Any) -> None:
    """A recipe's trainer has frozen parameters and added adapters by its own keys."""
    backend, recipe = BACKENDS[job.backend], job.recipe
    if recipe.frozen and not backend.workflow:
        _freeze(job, model)
    if recipe.lora and not backend.workflow:
        _add_adapters(job, model, recipe.lora)
    is_torch, key = backend.framework == "torch", "train.lora.targets" if recipe.lora else "train.frozen"
    trains = any(each.requires_grad if is_torch else not each.stop_gradient for each in model.parameters())
    if (recipe.lora or recipe.frozen) and not trains:
        raise AlignError(f"{key} leaves a rank with nothing to train, which cannot be captured; use fewer ranks")
    if any(".lora_A" in name for name, _ in model.named_parameters()):
        _start_adapters(job, model)


def _parameters(job: Job, model: Any) -> tuple[Stack, list[Parameter]]:
    hooks = importlib.import_module(f"alignment.capture.frameworks.{BACKENDS[job.backend].framework}_hooks")
    stack = hooks.stack_of(model, job)
    found = placed_parameters(Names(stack, ()), [Pairer(open_checkpoint(Path(job.checkpoint)))])
    return stack, [each for each in found if not each.is_buffer]


def _chosen(job: Job, model: Any, key: str, matches: Callable[[str], bool]) -> Iterator[Parameter]:
    for each in _parameters(job, model)[1]:
        inside, outside = ([site.name for site in each.sites if matches(site.name) == way] for way in (True, False))
        if inside and outside:
            raise AlignError(
                f"{key} selects {inside[0]} but not {outside[0]}, and the backend {job.backend} holds both in one "
                f"parameter, {each.sites[0].native}; select both or neither"
            )
        if inside:
            yield each


def _freeze(job: Job, model: Any) -> None:
    for each in _chosen(job, model, "train.frozen", lambda name: any(fnmatchcase(name, p) for p in job.recipe.frozen)):
        if BACKENDS[job.backend].framework == "torch":
            each.tensor.requires_grad_(False)
        else:
            each.tensor.stop_gradient = True


def _add_adapters(job: Job, model: Any, lora: Lora) -> None:
    weights = [each.sites[0].native for each in _chosen(job, model, "train.lora.targets", lora.adapts)]
    driver = job.backend if BACKENDS[job.backend].framework == "torch" else "paddle"
    importlib.import_module(f"alignment.drivers.{driver}.lora").add_adapters(model, weights, lora)


def _start_adapters(job: Job, model: Any) -> None:
    """Each library draws A in its own way, and a B of zeros gives A no gradient. Adapters that were loaded stay."""
    stack, parameters = _parameters(job, model)
    adapter, factors = stack.adapter, [each for each in parameters if is_adapter(each.sites[0].name)]
    if any(decode(*adapter.export(each.tensor)).any() for each in factors if ".lora_B." in each.sites[0].name):
        return
    for each in factors:
        values = np.zeros(each.tensor.shape, np.float32)
        for site in each.sites:
            shape = site.layout.select(values).shape
            place = site.layout.place(shape)
            fill(values, site.layout, _drawn(site.name, place.whole if place else shape))
        adapter.assign(each.tensor, adapter.restore(values, each.tensor))


def _drawn(name: str, shape: Shape) -> Tensor:
    """By its name alone, so in every layout alike, and in bfloat16, so in every precision alike."""
    size = _SIZE_OF_B if ".lora_B." in name else shape[1] ** -0.5
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-size, size, shape)
    return Tensor.of(Key(1, None, "weight", name), encode(values, "bfloat16"), "bfloat16")
