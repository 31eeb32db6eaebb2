"""The recorder's own logic, on numpy. Each framework's adapter has its own tests."""

import numpy as np
import pytest

from alignment.capture.isolation import Reference
from alignment.capture.recorder import Recorder
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.dump.reader import open_dump
from alignment.dump.writer import DumpWriter
from alignment.errors import AlignError
from alignment.pairing.sites import Layout, Site, Split
from alignment.patches import registry as patches
from alignment.spec.capture import Selection


class NumpyAdapter:
    def export(self, tensor):
        return tensor, tensor.dtype.name

    def digest(self, tensor, select):
        return None

    def in_backward(self):
        return False

    def restore(self, values, like):
        return values.astype(like.dtype)

    def assign(self, target, source):
        target[...] = source


def recorder(folder, selection=None, rank=0, world_size=1, against=None, lifted=False):
    writer = DumpWriter(folder, rank=rank, world_size=world_size)
    reference = against and Reference(Dump(folder, {key: Tensor.of(key, value) for key, value in against.items()}))
    return Recorder(NumpyAdapter(), writer, selection or Selection(), reference=reference, lifted=lifted)


def fused_sites(rank):
    """Gate and up, transposed and interleaved in one native weight, with the rows shared out between two ranks."""
    split = (Split(0, rank, 2),)
    return [Site(name, "fc1", Layout(lambda w, i=i: w.T[i::2], split)) for i, name in enumerate(("gate", "up"))]


def test_fused_shards_are_assembled_and_isolation_puts_the_reference_back_in_the_same_places(tmp_path):
    whole = {Key(1, None, "weight", name): np.arange(12.0).reshape(4, 3) + i for i, name in ((0, "gate"), (50, "up"))}
    for rank in (0, 1):
        native = np.zeros((3, 4))
        isolated = recorder(tmp_path / "own", rank=rank, world_size=2, against=whole)
        isolated.parameters("weight", [(native, fused_sites(rank))])
        isolated.writer.finish({})
        after = recorder(tmp_path / "after", rank=rank, world_size=2)
        after.parameters("weight", [(native, fused_sites(rank))])
        after.writer.finish({})
    for key, values in whole.items():
        assert not open_dump(tmp_path / "own").tensors[key].read().any()
        assert np.array_equal(open_dump(tmp_path / "after").tensors[key].read(), values)


def test_pinned_partial_sums_add_up_to_the_reference(tmp_path):
    against = {Key(1, None, "output", "x"): np.array([3.0, 4.0])}
    parts = [
        recorder(tmp_path, rank=rank, world_size=2, against=against).observe(
            "output", np.ones(2), Site("x", layout=Layout(summand=rank, summands=2))
        )
        for rank in (0, 1)
    ]
    assert sum(parts).tolist() == [3.0, 4.0]


def test_a_reference_of_another_shape_is_not_passed_on(tmp_path):
    own = np.ones(3)
    assert (
        recorder(tmp_path, against={Key(1, None, "output", "x"): np.ones(2)}).observe("output", own, Site("x")) is own
    )


def test_float32_in_a_lifted_run_is_an_error(tmp_path):
    with pytest.raises(AlignError, match="still float32 in a lifted run: the lift missed a cast in native_x"):
        recorder(tmp_path, lifted=True).observe("output", np.ones(2, np.float32), Site("x", "native_x"))


def test_filters_never_drop_a_loss():
    selection = Selection(steps=(1, 2, 9), exclude=("*",))
    assert selection.wants(5, "loss", "loss") and not selection.wants(1, "output", "x")


def test_weights_are_kept_only_where_the_step_before_did_not_keep_them():
    selection = Selection(steps=(1, 2, 9))
    assert [step for step in range(1, 10) if selection.wants(step, "weight", "w")] == [1, 9]


def test_a_patch_applies_once_and_names_itself_when_its_target_has_moved():
    calls = []

    @patches.patch
    def counted():
        calls.append(1)

    @patches.patch
    def moved():
        patches.wrap(np, "no_such_function")

    counted()
    counted()
    assert calls == [1] and "test_recorder.counted" in patches.applied()
    with pytest.raises(AlignError, match=r"test_recorder.moved .*no_such_function"):
        moved()
