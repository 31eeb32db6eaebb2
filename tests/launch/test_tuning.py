import pytest

from alignment.errors import AlignError

FREE = "deterministic_mode=false"
SHAPE = "--api_method c -m 64 -n {} -k 16 --transA N"


def hipblaslt(seen):
    return {name: value for name, value in seen.items() if "HIPBLASLT" in name}


@pytest.fixture
def stage(bench, machine, monkeypatch):
    machine("rocm")
    monkeypatch.setenv("HIPBLASLT_TUNING_OVERRIDE_FILE", "/left/over")
    return lambda number, *sets: bench.prepare("torch", *sets, tuning=number, tuning_dir=str(bench.folder / "tuned"))


def test_stage_0_tunes_online(bench, stage):
    expected = {"TE_HIPBLASLT_TUNING_RUN_COUNT": "10", "TE_HIPBLASLT_TUNING_ALGO_COUNT": "50"}
    assert hipblaslt(bench.received(stage(0, FREE))) == expected


def test_a_stage_says_where_it_does_nothing(bench, stage):
    assert "does nothing for torch, which runs without Transformer Engine" in stage(0, FREE).notes[0]
    bench.write("case.yaml", bench.case.read_text().replace("{backend: megatron}", "{command: [train]}"))
    assert "unless its command uses Transformer Engine" in stage(0, FREE).notes[0]
    assert "which runs without" in stage(0, FREE, "sides.torch.options.te_off=true").notes[0]
    assert not stage(1, FREE).notes
    on_cpu = bench.prepare("paddle", FREE, tuning=1, tuning_dir="tuned")
    assert on_cpu.notes[-1] == "hipBLASLt tuning stage 1 does nothing for paddle, which runs on the CPU"


def test_stage_1_records_shapes_in_a_file_for_each_node_and_process(bench, stage):
    shapes = bench.folder / "tuned" / "shapes"
    expected = {"HIPBLASLT_LOG_MASK": "32", "HIPBLASLT_LOG_FILE": f"{shapes}/torch.node0.%i.txt"}
    assert hipblaslt(bench.received(stage(1, FREE))) == expected
    assert shapes.is_dir()


def test_stage_2_tunes_and_is_skipped_and_stage_3_uses_its_file(bench, stage, cli):
    with pytest.raises(AlignError, match="run hipBLASLt tuning stage 1 first"):
        stage(2, FREE)
    with pytest.raises(AlignError, match=r"solutions\.txt: no such file"):
        stage(3, FREE)
    lines = [
        f"hipblaslt-bench {SHAPE.format(n)} --algo_method index --solution_index {i}" for i, n in enumerate([8, 9, 8])
    ]
    bench.write("tuned/shapes/torch.node0.7.txt", "\r\n".join(["something else", *lines]))

    done = cli("run", bench.case, "--set", FREE, "--tuning=2", "--tuning-dir=tuned", "--json")
    assert (done.status, done.json["verdict"], done.json["compared"]) == (2, "error", 0)
    assert done.json["error"].startswith("skipped:")
    assert bench.calls("hipblaslt-bench") == [SHAPE.format(n).split() for n in (8, 9)]
    assert not list(bench.folder.rglob("workerlog.*"))

    solutions = bench.folder / "tuned" / "solutions.txt"
    assert len(solutions.read_text().splitlines()) == 2
    assert hipblaslt(bench.received(stage(3, FREE))) == {"HIPBLASLT_TUNING_OVERRIDE_FILE": str(solutions)}


@pytest.mark.parametrize("number", range(4))
def test_tuning_with_determinism_is_an_error_that_says_why(stage, number):
    with pytest.raises(AlignError, match="exclude each other: tuning picks GEMM kernels by timing"):
        stage(number)


def test_determinism_clears_an_inherited_override_file(bench, stage):
    expected = {"TE_HIPBLASLT_TUNING_RUN_COUNT": "0", "TE_HIPBLASLT_TUNING_ALGO_COUNT": "0"}
    assert hipblaslt(bench.received(stage(None))) == expected


def test_tuning_needs_rocm_and_a_folder(bench):
    with pytest.raises(AlignError, match="needs the rocm platform"):
        bench.prepare("torch", FREE, tuning=0)
    with pytest.raises(AlignError, match="needs --tuning-dir"):
        bench.prepare("torch", FREE, tuning=1, platform="rocm")
