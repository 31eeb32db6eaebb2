import math
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.compare import measure as module
from alignment.compare.measure import measure, measure_all
from alignment.dump.dtypes import DTYPES, decode, encode, is_float
from alignment.dump.keys import Key
from alignment.dump.model import ArrayStorage, Piece, Tensor

KEY = Key(1, 0, "output", "x")
quick = settings(max_examples=250)


def tensor(values, dtype="float64"):
    return Tensor.of(KEY, encode(np.asarray(values), dtype), dtype)


def exact(a, b):
    """(rel_l2, rel_max, gaps) in rational arithmetic."""
    a, b = ([Fraction(x) for x in each.read().reshape(-1).tolist()] for each in (a, b))
    gaps = [abs(x - y) for x, y in zip(a, b, strict=True)]
    if not any(gaps) or not any(a):
        return (math.inf if any(gaps) else 0.0,) * 2 + (gaps,)
    squared = sum(gap**2 for gap in gaps) / sum(x**2 for x in a)
    root = Fraction(math.isqrt((squared.numerator << 2400) // squared.denominator), 1 << 1200)
    return *(float(x) if x <= sys.float_info.max else math.inf for x in (root, max(gaps) / max(map(abs, a)))), gaps


@st.composite
def finite_tensors(draw, size, dtype):
    """Any bit pattern: denormals, the largest values and both zeros are as likely as ordinary numbers."""
    storage = DTYPES[dtype].storage
    if dtype == "bool":
        return Tensor.of(KEY, np.array(draw(st.lists(st.booleans(), min_size=size, max_size=size)), bool))
    top = 1 << (8 * storage.itemsize)
    patterns = st.integers(0, top - 1) | st.builds(
        lambda n, f: (top // 2 * n - f) % top,
        st.integers(0, 1),
        st.sampled_from([-3, 0, top >> 12 | 1, top >> 8, top >> 8 | 1]),
    )
    raw = np.array(draw(st.lists(patterns, min_size=size, max_size=size)), f"u{storage.itemsize}").view(storage)
    raw[~np.isfinite(decode(raw, dtype))] = 0
    return Tensor.of(KEY, raw, dtype)


@st.composite
def pairs(draw):
    size = draw(st.integers(0, 12))
    dtypes = st.sampled_from(["float64", "float32"]) | st.sampled_from(list(DTYPES))
    a = draw(finite_tensors(size, draw(dtypes)))
    b = draw(finite_tensors(size, draw(st.just(a.dtype) | dtypes)))
    if a.dtype == b.dtype:
        keep = np.array(draw(st.lists(st.booleans(), min_size=size, max_size=size)), bool)
        ours, theirs = (each.pieces[0].storage.read(0, size) for each in (a, b))
        b = Tensor.of(KEY, np.where(keep, ours, theirs), a.dtype)
    return a, b


@quick
@given(pairs(), st.sampled_from([2, 5, 1000]))
def test_distances_equal_those_of_exact_arithmetic(pair, slab):
    a, b = pair
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "SLAB_ELEMENTS", slab)
        patch.setattr(module, "SLABS_PER_TASK", 2)
        found = measure(a, b)
    rel_l2, rel_max, gaps = exact(a, b)
    assert (found.rel_l2, found.rel_max) == pytest.approx((rel_l2, rel_max), rel=1e-6, abs=1e-320)
    assert (found.abs_max == 0) == (not any(gaps)) == (found.worst_index is None)
    if any(gaps):
        assert gaps[found.worst_index[0]] >= max(gaps) * Fraction(999_999, 1_000_000)
    ours, theirs = (each.pieces[0].storage.read(0, a.size).tobytes() for each in pair)
    assert found.identical == (a.dtype == b.dtype and ours == theirs)
    assert found.nonfinite == (0, 0)


@settings(quick, max_examples=100)
@given(pairs())
def test_small_tensors_measured_together_are_as_far_apart_as_alone(pair):
    a, b = pair
    spoilt = tensor(np.full(a.shape, np.nan), b.dtype) if is_float(b.dtype) else b
    batch = [(a, b), (a, spoilt), (a, a), (b, a), (a, b)]
    for together, alone in zip(measure_all(batch), (measure(*each) for each in batch), strict=True):
        numbers = [(each.rel_l2, each.rel_max) for each in (together, alone)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-6, abs=1e-320, nan_ok=True)
        assert (together.identical, together.nonfinite) == (alone.identical, alone.nonfinite)
        assert (together.worst_index is None) == (alone.worst_index is None)


def test_the_worst_element_of_each_small_tensor_is_located_in_its_own_shape():
    moved = np.r_[np.ones(4), 2, 1]
    found = measure_all([(tensor(np.ones(shape)), tensor(moved.reshape(shape))) for shape in [(2, 3), (3, 2), (6,)]])
    assert [each.worst_index for each in found] == [(1, 1), (2, 0), (4,)]


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float64", s) for s in (1e-310, 1e-170, 1.0, 1e170, 1e307)] + [("float32", s) for s in (1e-38, 1e-22, 1, 1e37)],
)
def test_the_scale_does_not_matter(dtype, scale):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((3, 50_001))
    b = a + 1e-2 * rng.standard_normal(a.shape)
    found = measure(tensor(a * scale, dtype), tensor(b * scale, dtype))
    assert found.rel_l2 == pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a), rel=1e-4)
    assert found.rel_max == pytest.approx(np.abs(b - a).max() / np.abs(a).max(), rel=1e-4)


@pytest.mark.parametrize(
    ("dtype", "top"), [("float64", 1.7e308), ("float32", 3e38), ("bfloat16", 3e38), ("float16", 6e4)]
)
def test_a_difference_that_overflows_the_dtype(dtype, top):
    found = measure(tensor([top, top], dtype), tensor([-top, -top], dtype))
    assert (found.rel_l2, found.rel_max, found.nonfinite) == (pytest.approx(2), 2, (0, 0))


def test_one_bad_element_in_a_large_tensor_is_seen_and_located():
    a = np.ones((3, 1500, 1001), np.float32)
    b = a.copy()
    b[2, 1499, 77] = 1.5
    found = measure(Tensor.of(KEY, a), Tensor.of(KEY, b))
    assert (found.rel_max, found.worst_index, found.abs_max) == (0.5, (2, 1499, 77), 0.5)
    assert found.rel_l2 == pytest.approx(0.5 / math.sqrt(a.size))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e5m2"])
def test_nonfinite_values_are_counted_and_leave_no_distance(dtype, monkeypatch):
    monkeypatch.setattr(module, "SLAB_ELEMENTS", 2)
    a, b = tensor([9, 1, 1, np.inf, 1, 1], dtype), tensor([1, 1, 1, np.inf, np.nan, -np.inf], dtype)
    found = measure(a, b)
    assert (found.nonfinite, found.worst_index, found.identical) == ((1, 3), (3,), False)
    assert math.isnan(found.rel_l2) and math.isnan(found.rel_max)
    assert (measure(b, b).identical, measure(b, b).nonfinite) == (True, (3, 3))


def test_zeros():
    assert measure(tensor([0.0, 0.0]), tensor([0.0, 5e-324])).rel_max == math.inf
    assert measure(tensor([0.0]), tensor([0.0])).identical
    signed = measure(tensor([0.0]), tensor([-0.0]))
    assert (signed.identical, signed.rel_l2, signed.abs_max) == (False, 0, 0)


@pytest.mark.parametrize(("ours", "theirs"), [("int64", "int64"), ("uint64", "uint64"), ("int64", "uint64")])
def test_large_integers_one_apart_differ(ours, theirs):
    found = measure(Tensor.of(KEY, np.array([2**62], ours)), Tensor.of(KEY, np.array([2**62 + 1], theirs)))
    assert (found.abs_max, found.rel_max) == (1, 2.0**-62)


def test_a_negative_integer_against_a_float_very_near_it():
    assert measure(tensor([-1], "int64"), tensor([-1 + 2**-40])).rel_max == 2**-40


def test_scalars():
    found = measure(tensor(2.0), tensor(3.0, "bfloat16"))
    assert (found.rel_l2, found.rel_max, found.worst_index) == (0.5, 0.5, ())


def test_shards_are_merged_slab_by_slab(monkeypatch):
    monkeypatch.setattr(module, "SLAB_ELEMENTS", 4)
    whole = np.arange(60.0).reshape(2, 5, 6)
    pieces = [Piece((2, 5, 3), (0, 0, at), ArrayStorage(whole[..., at : at + 3].copy())) for at in (0, 3)]
    sharded = Tensor(KEY, "float64", whole.shape, pieces)
    moved = whole.copy()
    moved[1, 2, 4] += 1
    same, other = measure_all([(sharded, tensor(whole)), (sharded, tensor(moved))])
    assert same.identical
    assert (other.worst_index, other.abs_max) == ((1, 2, 4), 1)


@pytest.mark.parametrize(("finite", "read"), [(True, False), (False, True), (None, True)])
def test_equal_digests_spare_the_reading_only_of_finite_tensors(finite, read):
    a, b = tensor([np.nan]), tensor([np.nan])
    for each in (a, b):
        each.pieces[0].digest, each.pieces[0].finite = "xxh3:0", finite
    assert any(measure(a, b).nonfinite) == read


def test_unequal_shapes_have_no_distance():
    with pytest.raises(ValueError, match="shapes"):
        measure(tensor([1.0, 1.0]), tensor([[1.0, 1.0]]))
