import pytest

from alignment import locations
from alignment.result import Result, Side


@pytest.fixture
def stale(bench):
    return bench.write("old/megatron/core/__init__.py", "").parents[2]


def test_it_shows_layers_interpreters_devices_and_packages(bench, machine, cli, monkeypatch):
    machine("cuda", gpus=1)
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    monkeypatch.setenv("RANK", "3")
    done = cli("doctor", bench.case, "--env=HF_TOKEN=hush-hush")
    lines = {" ".join(line.split()) for line in done.out.splitlines()}
    assert done.status == 0
    assert lines >= {
        "torch: megatron on Stand-in GPU, platform cuda",
        "paddle: paddle on cpu, platform cpu",
        f"alignment 0.1.0 {locations.PACKAGE}".replace("0.1.0", done.out.split()[1]),
        f"torch 1.2.3 {next(bench.python.parents[1].glob('lib/*/site-packages/torch'))}",
        "NCCL_ALGO determinism, over shell Ring",
        "RANK backend, over shell (removed)",
        "HF_TOKEN command line <redacted>",
    }


def test_a_stale_copy_fails_with_the_remedy(bench, cli, monkeypatch, stale):
    monkeypatch.setenv("PYTHONPATH", str(stale))
    done = cli("doctor", bench.case, "--json")
    assert done.status == 2
    assert f"side torch: megatron.core comes from {stale}/megatron/core, which shadows" in done.err
    assert f"Take {stale} off PYTHONPATH" in done.err
    assert done.json["sides"]["torch"]["packages"]["megatron.core"]["version"] is None
    assert len(done.json["problems"]) == 1  # the Paddle side has no use for Megatron


def test_a_stale_install_is_no_excuse(bench, cli, monkeypatch, stale):
    bench.write("old/megatron_core-0.1.dist-info/METADATA", "Name: megatron-core\nVersion: 0.1\n")
    monkeypatch.setenv("PYTHONPATH", str(stale))
    assert cli("doctor").status == 2


def test_a_copy_that_the_case_names_is_the_intended_one(bench, cli, monkeypatch, stale):
    monkeypatch.setenv("PYTHONPATH", str(stale))
    assert cli("doctor", bench.case, "--set", f"sides.torch.env.PYTHONPATH={stale}").status == 0


def test_a_stale_copy_in_an_image(bench, cli):
    bench.write("bin/image/megatron/core/__init__.py", "")
    done = cli("doctor", bench.case, "--container=torch=trainer:1")
    assert done.status == 2
    assert "out of the image trainer:1" in done.err


def test_one_broken_side_does_not_hide_the_other(bench, cli):
    done = cli("doctor", bench.case, "--set", "sides.torch.python=nowhere")
    assert done.status == 2
    assert "no such interpreter" in done.err
    assert "paddle: paddle on cpu" in done.out


def test_two_runs_can_be_diffed(tmp_path, cli):
    def run(name, version, **variables):
        info = {"packages": {"torch": {"version": version, "location": "/env/torch"}}}
        side = Side(backend="megatron", info=info, environment={"OMP_NUM_THREADS": "1", **variables})
        Result(verdict="rounding", sides={"torch": side}).save(tmp_path / name)
        return tmp_path / name

    a, b = run("a", "2.10", NCCL_ALGO="Ring"), run("b", "2.11")
    assert cli("doctor", "--diff", a, a / "result.json").status == 0
    done = cli("doctor", "--diff", a, b, "--json")
    assert done.status == 1
    assert done.json["differences"] == [
        {"side": "torch", "name": "torch version", "a": "2.10", "b": "2.11"},
        {"side": "torch", "name": "NCCL_ALGO", "a": "Ring", "b": None},
    ]
    assert cli("doctor", "--diff", a, b).out.splitlines()[-1].split() == ["torch", "NCCL_ALGO", "Ring", "(none)"]
    Result(verdict="error").save(tmp_path / "empty")
    assert cli("doctor", "--diff", tmp_path / "empty", tmp_path / "empty").status == 2
