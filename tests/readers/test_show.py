import numpy as np
import pytest


@pytest.fixture
def dump(files):
    return files.dump("dump", [3.5, 2.5])


def test_listing_and_its_filters(cli, dump):
    assert len(cli("show", dump, "--json").json["tensors"]) == 6
    chosen = cli("show", dump, "model.*", "--step", 2, "--micro", 1, "--json").json["tensors"]
    assert [(each["step"], each["micro"], each["shape"]) for each in chosen] == [(2, 1, [2, 10, 30])]
    rows = [line.split() for line in cli("show", dump, "--kind", "loss").out.splitlines()]
    assert rows[-1] == ["2", "loss", "loss", "float32", "[]", "2.5"]


def test_a_tensor_by_either_name(cli, dump):
    text = cli("show", dump, "decoder.final_norm", "--step", 1, "--micro", 0).out
    assert "min 0  max 599  mean 299.5" in text
    assert "at [0:1, 0:4, 0:6]" in text
    assert cli("show", dump, "model.norm", "--at", "1,-1,3:5", "--json").json["tensors"][0]["values"] == [[[573, 574]]]


@pytest.mark.parametrize("scale", [1, 1e300, 1e-300])
def test_statistics_span_slabs_and_leave_out_what_is_not_finite(cli, files, scale):
    finite = np.linspace(0, 5, 1_500_000)
    path = files.arrays("a.npz", x=np.concatenate([[np.nan, -np.inf], finite * scale]))
    (shown,) = cli("show", path, "x", "--json").json["tensors"]
    figures = {"min": 0, "max": 5, "mean": finite.mean(), "std": finite.std(), "norm": np.linalg.norm(finite)}
    expected = {name: figure * scale for name, figure in figures.items()} | {"zeros": 1, "nan": 1, "inf": 1}
    assert shown["statistics"] == pytest.approx(expected, rel=1e-12, abs=0)
    assert shown["values"][:2] == ["nan", "-inf"]


@pytest.mark.parametrize("array", [np.zeros((0, 3)), np.asarray(7), np.asarray([True, False]), np.full(2, np.nan)])
def test_odd_arrays(cli, files, array):
    path = files.arrays("a.npz", x=array)
    assert cli("show", path, "x").status == 0
    assert np.shape(cli("show", path, "x", "--json").json["tensors"][0]["values"])[:1] == array.shape[:1]


def test_a_hash_has_no_values(cli, files):
    log = files.write("log", files.anchors([3, 2]))
    assert "only the digest was kept" in cli("show", log, "per_token_loss.mtp.rank0", "--order", "main,mtp").out


def test_a_name_cannot_steer_the_terminal(cli, files):
    assert "\x1b" not in cli("show", files.arrays("a.npz", **{"\x1b[2J": np.ones(1)})).out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.nrom"], "did you mean 'model.norm'"),
        (["--step", 3], "there is [1, 2]"),
        (["model.norm", "--at", "2"], "selects nothing of an axis of 2"),
        (["model.norm", "--at", "0,0,0,0"], "at most 3"),
        (["--at", "0"], "needs the exact NAME"),
    ],
)
def test_what_is_not_there(cli, dump, words, cause):
    done = cli("show", dump, *words)
    assert done.status == 2
    assert cause in done.err
