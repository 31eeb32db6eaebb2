"""A small training run in numpy, with the rounding that a framework would add."""

from pathlib import Path

import numpy as np
import pytest

from alignment.dump.dtypes import decode, encode, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

SHAPES = {"net.proj.weight": (24, 16), "net.proj.bias": (24,), "net.norm.weight": (16,)}


def train(side, *, dtype="float32", lr=1e-5, decay=0.1, eps=1e-8, beta2=0.95, steps=3, zero=(), seed=0, report=True):
    """AdamW on fixed gradients plus this side's own noise. The gradients of `zero` are nothing but that noise."""
    shared, own = np.random.default_rng(seed), np.random.default_rng([seed, *side.encode()])
    wide = "float64" if dtype == "float64" else "float32"
    tensors = {}

    def add(step, kind, name, values, dtype=wide):
        key = Key(step, None, kind, name)
        tensors[key] = Tensor.of(key, encode(np.asarray(values), dtype), dtype)
        return decode(encode(np.asarray(values), dtype), dtype)

    weights = {name: add(1, "weight", name, shared.normal(0, 0.1, shape), dtype) for name, shape in SHAPES.items()}
    moments = dict.fromkeys(SHAPES, (0.0, 0.0))
    for step in range(1, steps + 1):
        grads = {}
        for name, shape in SHAPES.items():
            exact = shared.normal(0, 0.01, shape) * (name not in zero)
            grads[name] = add(step, "grad", name, exact + own.normal(0, 0.01 * roundoff(dtype) / 2, shape), dtype)
        add(step, "optimizer", "optimizer.lr", lr, "float64")
        for name, grad in grads.items():
            mean, square = moments[name] = (
                0.9 * moments[name][0] + 0.1 * grad,
                beta2 * moments[name][1] + (1 - beta2) * grad**2,
            )
            move = lr * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - beta2**step)) + eps)
            weights[name] = add(step, "updated", name, weights[name] * (1 - lr * decay) - move)
    settings = {"weight_decay": decay, "adam_eps": eps, "adam_beta1": 0.9, "adam_beta2": beta2}
    info = {"side": side, "precision": "lifted" if dtype == "float64" else dtype}
    return Dump(Path(side), tensors, info=info, settings={"optimizer": settings} if report else {})


@pytest.fixture(scope="session", name="train")
def train_fixture():
    return train
