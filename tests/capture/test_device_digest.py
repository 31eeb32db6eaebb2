import json
import os
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment import locations
from alignment.capture.device_digest import Integers, mixed_digest
from alignment.launch.setup import Environment

IN_FRAMEWORK = """
import json, numpy, {0}
from alignment.capture.frameworks.{0}_adapter import device_digest
make = getattr({0}, "to_tensor", None) or {0}.tensor
values = numpy.linspace(-3, 3, 24).reshape(4, 6)
tensors = [values, values.astype("f4"), values.astype("i8"), values.astype("f4") * numpy.inf]
print(json.dumps([device_digest(make(each).T) for each in tensors]))
"""


def digest(array):
    bits = np.ascontiguousarray(array).reshape(-1).view(f"i{array.itemsize}")
    return mixed_digest(
        bits, array.shape, array.dtype.name, Integers(int, np.arange, lambda block: block.astype(np.int64))
    )


@given(st.integers(0, 999), st.sampled_from(["f2", "f4", "f8"]))
def test_it_sees_what_a_plain_sum_or_xor_misses(seed, dtype):
    a = (np.random.default_rng(seed).permutation(64).reshape(8, 8) + 1).astype(dtype)
    two_signs, one_bit = a.copy(), a.copy()
    two_signs[0, :2] *= -1
    one_bit[3, 3] = np.nextafter(a[3, 3], 0)
    others = [a.T, -a, a[::-1], a.reshape(4, 16), two_signs, one_bit]
    assert digest(a) == digest(a.copy()) and len({digest(each) for each in [a, *others]}) == 7


@pytest.mark.stack
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_each_framework_computes_the_same_digest_as_numpy(framework):
    environment = Environment(framework)
    command = [os.environ.get(environment.variable) or environment.python, "-c", IN_FRAMEWORK.format(framework)]
    done = subprocess.run(command, cwd=locations.PACKAGE.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    values = np.linspace(-3, 3, 24).reshape(4, 6).T
    arrays = [values, values.astype("f4"), values.astype("i8"), values.astype("f4") * np.inf]
    expected = [[[6, 4], each.dtype.name, digest(each), bool(np.isfinite(each).all())] for each in arrays]
    assert json.loads(done.stdout.splitlines()[-1]) == expected
