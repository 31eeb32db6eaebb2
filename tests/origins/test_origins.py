"""Which code an isolated run's differing tensors are put down to."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.compare.bits import count_bits
from alignment.compare.findings import failing, first_divergence, origins
from alignment.compare.judge import judge
from alignment.dump.dtypes import encode
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

FORWARD = """
input net.block; input net.block.norm; output net.block.norm; output net.block.left; output net.block.right;
input net.block.scorer; scores net.block.scorer; loss net.block.scorer.loss; input net.block.out; output net.block.out;
output net.block; input head; output head"""
MODULES = ["head", "net.block.out", "net.block.scorer", "net.block.right", "net.block.left", "net.block.norm"]


def keys():
    forward = [tuple(item.split()) for item in FORWARD.split(";")]
    backward = [(f"{kind}_grad", name) for kind, name in reversed(forward) if kind in ("input", "output")]
    parameters = {kind: [(kind, f"{name}.weight") for name in MODULES] for kind in ("weight", "grad", "updated")}
    order = [*parameters["weight"], *forward, *backward, *parameters["grad"], *parameters["updated"]]
    return [Key(1, None, kind, name) for kind, name in order]


def dump(changes):
    tensors = {}
    for seed, key in enumerate(keys()):
        change = changes.get(f"{key.kind} {key.name}", 1.0)
        if change is not None:
            native = key.name.replace("left", "fused").replace("right", "fused")
            tensors[key] = Tensor.of(key, np.random.default_rng(seed).normal(size=(3, 4)) * change, native=native)
            tensors[key].pieces[0].finite = bool(np.isfinite(change))
    return Dump(Path(), tensors)


def found(other, reference=None):
    other = dict.fromkeys(other, 2.0) if isinstance(other, list) else other
    a, b = dump(reference or {}), dump(other)
    return [f"{finding.phase} {finding.name}" for finding in origins(a, b, judge(a, b), ("a", "b"))]


@pytest.mark.parametrize(
    ("differing", "expected"),
    [
        (["output head", "input_grad head", "grad head.weight"], ["forward head"]),
        (["input net.block.out", "output_grad net.block.norm"], ["forward net.block"]),
        (["output net.block.norm", "input_grad head"], ["forward net.block.norm", "backward head"]),
        (["grad net.block.norm.weight"], ["backward net.block.norm.weight"]),
        (["weight head.weight"], ["load head.weight"]),
        (["updated head.weight"], ["update head.weight"]),
        ([f"updated {name}.weight" for name in MODULES], ["update optimizer"]),
        ([f"grad {name}.weight" for name in MODULES], ["backward model"]),
        (["output net.block.left", "output net.block.right", "input_grad net.block"], ["forward net.block.left"]),
        (["loss net.block.scorer.loss", "input net.block.out", "grad net.block.scorer.weight"], ["forward net.block"]),
        (["scores net.block.scorer", "input net.block.out"], ["forward net.block.scorer", "forward net.block"]),
    ],
)  # fmt: skip
def test_each_fault_is_one_origin(differing, expected):
    assert found(differing) == expected


PARENTS = dict.fromkeys(MODULES[1:], "net.block") | {"net.block": "model", "head": "model"}


@pytest.mark.parametrize("key", keys(), ids=lambda key: f"{key.kind} {key.name}")
def test_any_one_tensor_is_put_down_to_the_code_that_made_it(key):
    made_by_parent = key.kind in ("input", "output_grad")
    owner = PARENTS[key.name] if made_by_parent else key.name.removesuffix(".loss")
    assert found({f"{key.kind} {key.name}": 1 + 1e-8}) == [f"{key.phase} {owner}"]


@given(st.sets(st.sampled_from([f"{key.kind} {key.name}" for key in keys()]), min_size=1), st.sampled_from([2.0, None]))
def test_every_differing_tensor_belongs_to_exactly_one_origin_and_origins_come_in_order(differing, change):
    a, b = dump({}), dump(dict.fromkeys(differing, change))
    rows = judge(a, b)
    findings = origins(a, b, rows, ("a", "b"))
    assert sorted(row.key for finding in findings for row in finding.rows) == sorted(row.key for row in failing(rows))
    starts = [keys().index(finding.rows[0].key) for finding in findings]
    assert starts == sorted(starts) and all(finding.isolated for finding in findings)


@given(st.sets(st.sampled_from(["head", "net.block.out", "net.block.norm", "net.block"]), min_size=1))
def test_faults_in_several_modules_do_not_hide_each_other(modules):
    assert sorted(found([f"output {name}" for name in modules])) == sorted(f"forward {name}" for name in modules)


def test_nothing_behind_a_tensor_of_another_shape_is_called_an_origin():
    a, b = dump({}), dump({"output head": 2.0})
    key = Key(1, None, "output", "net.block.norm")
    b.tensors[key] = Tensor.of(key, np.ones((2, 2)))
    assert [finding.name for finding in origins(a, b, judge(a, b), ("a", "b"))] == ["net.block.norm"]


def test_without_isolation_no_finding_claims_to_be_an_origin():
    a, b = dump({}), dump({"output net.block.norm": 2.0, "output head": 2.0})
    findings = first_divergence(a, b, judge(a, b), ("a", "b"))
    assert [(each.name, each.isolated) for each in findings] == [("net.block.norm", False), ("head", False)]


def test_a_cut_graph_is_one_origin_with_the_gradients_that_it_starves():
    cut = {"output_grad net.block.out": None, "input_grad net.block.out": None, "grad net.block.out.weight": 0.0}
    assert found(cut) == ["backward net.block"]


def test_a_detached_input_is_not_held_against_the_parent_as_well():
    assert found({"input_grad net.block.out": None, "input_grad net.block": 2.0}) == ["backward net.block.out"]


def test_the_references_nan_is_named_where_it_starts():
    spread = dict.fromkeys(["output net.block.out", "output net.block", "input head", "output head"], np.nan)
    assert found({}, spread) == ["forward net.block.out"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_ulps_are_counted_in_the_tensors_own_dtype(dtype):
    raw = encode(np.array([1.5, 3e-9, -700.0, 0.0]), dtype)
    moved = (raw.view(f"u{raw.itemsize}") + np.array([0, 3, 1, 1], f"u{raw.itemsize}")).view(raw.dtype)
    bits = count_bits(*(Tensor.of(keys()[0], x, dtype) for x in (raw, moved)))
    assert (bits.elements, bits.of, bits.max_ulps) == (3, 4, 3)
