"""Weight decay is named as such, with the weights that it concerns."""

import numpy as np
import pytest

from alignment.compare.findings import origins
from alignment.compare.judge import judge

pytestmark = pytest.mark.filterwarnings("error")

SHAPES = {"embed.weight": (16, 8), "head.weight": (16, 8)} | {
    f"layers.{n}.{name}.weight": shape for n in range(3) for name, shape in (("norm", (16,)), ("up", (16, 8)))
}
ADAM = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}
RATE = 1e-2


def _train(scene, decays, declared=(0.1, 0.1), *, clip=1.0, adam=True):
    """Paddle's optimizer has float32 scalars. The clip factor is not recorded."""
    ours, theirs = (ADAM | {"weight_decay": each} for each in declared)
    scene.settings("optimizer", ours, theirs | {"scalar_dtype": "float32"})
    scene.add("optimizer", "optimizer.lr", RATE, dtype="float64", exact=True)
    for name, shape in SHAPES.items():
        weight, grad = scene.add("weight", name, scene.normal(*shape)), scene.add("grad", name, scene.normal(*shape))
        first, second = decays(name)
        second, eps = np.float32([second, 1e-8]).tolist()
        moves = [clip * grad / (clip * np.abs(grad) + each) if adam else grad for each in (1e-8, eps)]
        updates = (
            weight * (1 - RATE * decay) - RATE * move for decay, move in zip((first, second), moves, strict=True)
        )
        scene.add("updated", name, *updates, exact=True)
    scene.add("updated", "router.bias", scene.add("weight", "router.bias", scene.normal(4)), exact=True)  # a buffer


def _step(scene, *args, **kwargs):
    _train(scene, *args, **kwargs)
    cause = scene.cause("optimizer")
    assert cause.kind == "decay"
    return cause


@pytest.mark.parametrize("clip", [1.0, 0.767])
@pytest.mark.parametrize("adam", [True, False])
def test_decay_against_none(wide, clip, adam):
    cause = _step(wide, lambda _: (0.1, 0.0), (0.1, 0.0), clip=clip, adam=adam)
    assert cause.text == "weight decay: 0.1 on torch, 0 on paddle"


@pytest.mark.parametrize(
    ("part", "which"),
    [
        ("norm", "for the weights with one axis, such as norms and biases (3 of 8 parameters)"),
        ("up", "for layers.*.up.weight (3 of 8 parameters)"),
        ("embed", "for embed.weight (1 of 8 parameters)"),
        ("1.up", "for layers.1.up.weight (1 of 8 parameters)"),
    ],
)
def test_which_weights_are_decayed(wide, part, which):
    cause = _step(wide, lambda name: (0.0 if part in name else 0.1, 0.1))
    assert cause.text == f"weight decay: 0 on torch, 0.1 on paddle, {which}"


def test_under_another_optimizer_only_the_difference_is_known(wide):
    cause = _step(wide, lambda name: (0.1, 0.0 if "norm" in name else 0.1), adam=False)
    assert cause.text.startswith("weight decay is 0.1 smaller on paddle than on torch, for the weights with one axis")
    assert cause.by_side["torch"].startswith("weight decay is 0.1 larger on torch than on paddle")


@pytest.mark.parametrize(
    ("rate", "text"),
    [
        (0.0, "torch changes this buffer by up to 0.001 in a step, and paddle does not change it"),
        (0.01, "a step changes this buffer by up to 0.001 on torch, 0.01 on paddle"),
    ],
)
def test_the_update_of_a_buffer_is_not_the_optimizers_and_hides_no_decay(wide, rate, text):
    bias, signs = wide.add("weight", "gate.bias", wide.normal(8) / 10), np.sign(wide.normal(8))
    wide.add("grad", "gate.weight", signs, -signs)
    wide.add("updated", "gate.bias", bias + 0.001 * signs, bias + rate * signs, exact=True)
    wide.dumps[0].parameters["gate.bias"] = {"role": "buffer"}
    _train(wide, lambda _: (0.1, 0.0), (0.1, 0.0))
    found = origins(*wide.dumps, judge(*wide.dumps), ("torch", "paddle"))
    kinds = [("gate.weight", "sign"), ("gate.bias", "buffer"), ("optimizer", "decay")]
    assert [(each.name, each.cause_kind) for each in found] == kinds
    assert found[1].cause == text
