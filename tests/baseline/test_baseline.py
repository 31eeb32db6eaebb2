import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment import locations
from alignment.baseline.drift import lines_of, measure_drift
from alignment.baseline.file import Baseline, read_baseline
from alignment.baseline.fingerprint import Slot, distance, fingerprint
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.errors import AlignError

LAYER = "model.layers.0.mlp"
SLOT = Slot(1, "output", LAYER)


def everything(step, kind, name):
    return True


def sample(changes=()):
    values = {}
    for step in (1, 2):
        for micro, name in [(0, LAYER), (1, LAYER), (0, "model.layers.0.self_attn"), (0, "lm\thead")]:
            values[Key(step, micro, "output", name)] = np.arange(12.0).reshape(3, 4) / (step + micro + len(name))
        values[Key(step, None, "loss", "loss")] = np.array(step / 3)
    values |= dict(changes)
    return Dump(Path(), {key: Tensor.of(key, value) for key, value in values.items() if value is not None})


def estimate(a, b):
    return distance(SLOT, *(fingerprint(SLOT, [Tensor.of(Key(1, 0, "output", LAYER), x)]) for x in (a, b)))


@given(st.integers(0, 999), st.sampled_from([1, 7, 50_000]), st.integers(-30, 30), st.booleans())
def test_the_estimate_is_near_the_true_distance_at_any_scale(seed, size, exponent, one_element):
    rng = np.random.default_rng(seed)
    a, error = rng.normal(size=size) * 10.0**exponent, rng.normal(size=size)
    if one_element:
        error *= np.arange(size) == seed % size
    b = a + error * (1e-7 * np.linalg.norm(a) / np.linalg.norm(error))
    assert 1e-8 < estimate(a, b) < 3e-7


def test_rounding_is_no_drift_and_a_permutation_or_nan_is():
    a = np.random.default_rng(0).normal(size=(64, 512))
    assert estimate(a, a * (1 + 1e-15)) < 1e-11
    assert min(estimate(a, a[::-1]), estimate(a, -a), estimate(a, np.roll(a, 32, axis=0))) > 0.1
    assert estimate(a * np.nan, a * np.nan) == estimate(0 * a, a) == math.inf


def test_drift_names_a_tensor_in_the_first_step_and_its_layer_after():
    frozen, off = lines_of(sample()), np.ones((3, 4))
    assert not measure_drift(frozen, sample(), everything).moved
    moved = measure_drift(frozen, sample({Key(step, 1, "output", LAYER): off for step in (1, 2)}), everything).moved
    assert list(moved) == [SLOT, Slot(2, "output", "model.layers.0.*")]


def test_a_tensor_that_has_gone_is_drift_unless_it_was_filtered_out():
    frozen, dump = lines_of(sample()), sample({Key(s, m, "output", LAYER): None for s in (1, 2) for m in (0, 1)})
    assert SLOT in measure_drift(frozen, dump, everything).moved
    drift = measure_drift(frozen, dump, lambda step, kind, name: name != LAYER)
    assert (drift.moved, drift.unchecked) == ({}, 2)


def test_capturing_from_another_step_disturbs_no_baseline():
    whole = sample()
    later = sample({key: None for key in whole.tensors if key.step == 1 and key.kind != "loss"})
    assert not measure_drift(lines_of(later), whole, everything).moved
    drift = measure_drift(lines_of(whole), later, lambda step, kind, name: step == 2 or kind == "loss")
    assert not drift.moved and Slot(2, "output", "model.layers.0.*") in drift.lines


def test_a_tap_added_later_disturbs_no_baseline():
    added = {Key(step, 0, "output", "model.layers.0.new"): np.ones(3) for step in (1, 2)}
    drift = measure_drift(lines_of(sample()), sample(added), everything)
    assert (drift.moved, drift.unknown) == ({}, 1)


def test_a_native_baseline_sees_one_bit():
    key = Key(2, 0, "output", LAYER)
    nudged = sample({key: np.nextafter(sample().tensors[key].read(), 9)})
    assert not measure_drift(lines_of(sample()), nudged, everything).moved
    assert measure_drift(lines_of(sample(), native=True), nudged, everything, native=True).moved


def test_a_file_round_trips_also_through_a_windows_checkout(tmp_path):
    lines, path = lines_of(sample()), tmp_path / "b.tsv"
    baseline = Baseline({"model": "x"}, 2, {"a": lines, "b": lines}, {"state": "probe"})
    baseline.write(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_baseline(path) == baseline


@given(st.data())
def test_a_cut_or_edited_file_is_refused(tmp_path_factory, data):
    path, text = tmp_path_factory.getbasetemp() / "cut.tsv", Path(__file__).with_name("version1.tsv").read_text()
    at = data.draw(st.integers(0, len(text) - 2))
    path.write_text(text[:at] + data.draw(st.sampled_from(["", "#" + text[at + 1 :]])))
    with pytest.raises(AlignError, match=r"cut\.tsv"):
        read_baseline(path)


def test_a_version_1_baseline_still_matches_its_tensors():
    drift = measure_drift(read_baseline(Path(__file__).with_name("version1.tsv")).lines_for("a"), sample(), everything)
    assert (drift.moved, len(drift.lines)) == ({}, 7)


def test_committed_baselines_are_small():
    sizes = [path.stat().st_size for path in (locations.bundled() / "baselines").glob("*.tsv")]
    assert sizes and max(sizes) < 512 << 10


def test_an_infinite_mask_keeps_its_places_and_hides_nothing():
    masked = np.array([1.5, -np.inf, 2.5, 3.5])
    assert estimate(masked, masked.copy()) == 0
    assert estimate(masked, masked * (1 + 1e-8)) > 1e-10 and estimate(masked, masked[[1, 0, 2, 3]]) > 0.1
