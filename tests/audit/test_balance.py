"""The finite-difference check on random chains of layers, whose gradients are written out in numpy."""

from pathlib import Path

import numpy as np
import pytest

from alignment.audit.balance import Flow, common_factor, failing_groups
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

LAYERS = [f"layers.{number}" for number in range(5)]
LOSS = Key(1, None, "loss", "loss")


def at(kind, layer):
    return Key(1, None, kind, f"{layer}.weight") if kind in ("weight", "grad") else Key(1, 0, kind, layer)


def dump_of(arrays):
    tensors = {key: Tensor.of(key, np.asarray(values)) for key, values in arrays.items()}
    return Dump(Path("chain"), tensors, parameters={f"{layer}.weight": {"role": "trained"} for layer in LAYERS})


def train(seed, wrong):
    """`wrong` has a factor for each gradient that is to be wrong."""
    random = np.random.default_rng(seed)
    width = random.integers(4, 12)
    arrays, x = {}, random.normal(size=(2, 7, width))
    for layer in LAYERS:
        weight = random.normal(size=(width, width)) / width**0.5
        y = np.tanh(x @ weight)
        arrays |= {at("weight", layer): weight, at("input", layer): x, at("output", layer): y}
        x = y
    arrays[LOSS], gradient = np.square(x).mean(), 2 * x / x.size
    for layer in reversed(LAYERS):
        arrays[at("output_grad", layer)] = gradient
        inner = gradient * (1 - arrays[at("output", layer)] ** 2)
        found = {
            at("grad", layer): np.einsum("bsi,bso->io", arrays[at("input", layer)], inner),
            at("input_grad", layer): inner @ arrays[at("weight", layer)].T,
        }
        arrays |= {key: values * wrong.get(key, 1) for key, values in found.items()}
        gradient = arrays[at("input_grad", layer)]
    return Flow(dump_of(arrays))


def sums_of(flow):
    """After an isolated run, in which each layer and the loss compute from moved tensors."""
    moved = {key: flow.moved(key, 1) for key in flow.users}
    arrays, x = {}, flow.dump.tensors[at("input", LAYERS[0])].read()
    for layer in LAYERS:
        arrays[at("input", layer)] = x
        arrays[at("output", layer)] = np.tanh(moved[at("input", layer)] @ moved[at("weight", layer)])
        x = moved[at("output", layer)]
    return flow.sums(dump_of(arrays | {LOSS: np.square(x).mean()}), list(moved), 1)


@pytest.mark.parametrize("seed", range(20))
def test_right_gradients_balance(seed):
    sums = sums_of(flow := train(seed, {}))
    assert set(LAYERS) <= sums.keys() and failing_groups(flow, sums) == [] and common_factor(sums) == 1


@pytest.mark.parametrize("factor", [0, -1, 1.001, np.nan])
@pytest.mark.parametrize("kind", ["grad", "input_grad"])
@pytest.mark.parametrize("seed", range(5))
def test_a_wrong_gradient_fails_its_own_layer_and_no_other(seed, kind, factor):
    flow = train(seed, {at(kind, LAYERS[seed]): factor})
    failing = [name for group in failing_groups(flow, sums_of(flow)) for name in group]
    assert LAYERS[seed] in failing
    assert np.isnan(factor) or failing == [LAYERS[seed]]


@pytest.mark.parametrize("factor", [0.5, 1.001, 8])
def test_a_factor_on_every_parameter_is_measured(factor):
    flow = train(0, {at("grad", layer): factor for layer in LAYERS})
    assert common_factor(sums_of(flow)) == pytest.approx(factor, rel=1e-5)
