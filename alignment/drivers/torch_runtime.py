"""The settings of a torch process, shared by the backends that run on torch."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.metadata
import os
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from alignment.errors import AlignError
from alignment.patches.registry import patch, wrap
from alignment.spec.job import Job


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Import the large libraries in here, which saves about a third of a worker's start."""
    # They make a million objects that live for good. Collecting among them costs seconds, and again at exit.
    gc.disable()
    thorough, importlib.metadata.packages_distributions = importlib.metadata.packages_distributions, _distributions
    try:
        yield
    finally:
        importlib.metadata.packages_distributions = thorough
        gc.freeze()
        gc.enable()


@functools.cache
def _distributions() -> dict[str, list[str]]:
    """Import name -> distributions. transformers and trl each ask, and Python's answer stats every installed file."""
    found: dict[str, list[str]] = {}
    for each in importlib.metadata.distributions():
        listed = each.read_text("top_level.txt") or each.read_text("RECORD") or ""
        name = each.name
        for package in set(re.findall(r"^\w+(?=$|/|\.py,)", listed, re.MULTILINE)):
            found.setdefault(package, []).append(name)
    return found


def configure(job: Job) -> None:
    if job.device == "cuda" and not torch.cuda.is_available():
        raise AlignError(f"side {job.side} asks for cuda, but torch {torch.__version__} sees no GPU")
    random.seed(job.recipe.seed)
    np.random.seed(job.recipe.seed)
    torch.manual_seed(job.recipe.seed)
    if job.device == "cpu" and job.dtype == "bfloat16":
        wide_layer_norm()
    if job.deterministic_mode:
        make_deterministic()


@patch
def wide_layer_norm() -> None:
    """The CPU kernel sums its parameters' gradients in bf16, where 1,024 ones make 256. CUDA's sums in float32."""

    @wrap(torch.nn.functional, "layer_norm")
    def layer_norm(original: Callable[..., torch.Tensor], x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) else value

        return original(x.float(), *map(wide, args), **{name: wide(each) for name, each in kwargs.items()}).to(x.dtype)


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
