"""Traces of small numpy programs, made with the capture's own graph. No framework starts."""

import sys

import numpy as np
import pytest

from alignment.capture.tracing.graph import Graph
from alignment.capture.tracing.lines import line_of
from alignment.descent.findings import descend
from alignment.dump.keys import Key
from alignment.dump.operations import Operation, Trace
from alignment.result import Bits, Finding

KEY = Key(1, 0, "output", "block")


def _softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


FUNCTIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(0.8 * x + 0.036 * x**3)),
    "relu": lambda x: np.maximum(x, 0),
    "softmax": _softmax,
    "mul": np.multiply,
    "masked_fill": lambda x, mask: np.where(mask, -np.inf, x),
    "cast": lambda x, dtype: x.astype(dtype),
    "slice": lambda x, index: x[index],
    "cat": np.concatenate,
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "bmm": lambda a, b: np.einsum("ik,kj->ij", a[:, ::-1], b[::-1]),  # a kernel that adds in another order
}


class Tensor(np.ndarray):
    def data_ptr(self):
        return self.ctypes.data

    def element_size(self):
        return self.itemsize


class Adapter:
    tensor_type = Tensor

    def export(self, tensor):
        return np.asarray(tensor), tensor.dtype.name


class Operations:
    """`ops.add(x, y)` computes with numpy, and traces that."""

    def __init__(self):
        self.graph = Graph(Adapter())

    def __getattr__(self, name):
        def call(*args):
            given = [each for arg in args for each in (arg if type(arg) is list else [arg])]
            tensors = [each.view(Tensor) for each in given if isinstance(each, np.ndarray)]
            constants = tuple(each for each in given if type(each) is float)
            operation = Operation(name, (line_of(sys._getframe(1)),), self.graph.operands(tensors), constants)
            result = np.asarray((FUNCTIONS.get(name) or getattr(np, name))(*args))
            self.graph.result(operation, result.view(Tensor))
            return result

        return call


def traced(program, *inputs):
    ops = Operations()
    for number, tensor in enumerate(inputs):
        ops.graph.pass_on(tensor.view(Tensor), f"input {number}")
    result = program(ops, *inputs)
    return result, Trace(ops.graph.operations, {KEY: [ops.graph.operand(result.view(Tensor))]})


@pytest.fixture
def trace_of():
    return lambda program, *inputs: traced(program, *inputs)[1]


@pytest.fixture
def compare():
    """The finding for two programs, which are given the same random matrices."""

    def run(left, right, *, dtype="float64", seed=0, **fields):
        inputs = list(np.random.default_rng(seed).standard_normal((2, 24, 24)).astype(dtype))
        (a, ours), (b, theirs) = traced(left, *inputs), traced(right, *inputs)
        error = float(np.linalg.norm(a - b) / np.linalg.norm(a))
        assert error != 0
        if dtype != "float64":
            fields |= {"cause_kind": "rounding", "bits": Bits(elements=1, of=1, max_ulps=1)}
        finding = Finding(step=1, phase="forward", name="block", cause="as before", rel_l2=error, **fields)
        descend(finding, KEY, {"left": ours, "right": theirs}, "lifted" if dtype == "float64" else "native")
        return finding

    return run


@pytest.fixture
def matrices():
    return np.random.default_rng(0).standard_normal((2, 24, 24))
