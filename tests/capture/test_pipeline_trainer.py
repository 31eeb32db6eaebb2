"""A user's trainer on Paddle's pipeline, under `align capture`, against the same model on one rank."""

from pathlib import Path

import pytest

from alignment.dump.reader import open_dump

pytestmark = pytest.mark.stack
TRAINER = Path(__file__).with_name("train_pipe.py")


@pytest.fixture(scope="module")
def trained(captured, pythons):
    def run(out, *arguments, flags=()):
        captured(out, [pythons["paddle"], TRAINER, *arguments], "--lift", *flags, timeout=150)
        return out

    return run


@pytest.fixture(scope="module")
def alone(trained, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("pipeline") / "alone", "toy", "1")


def test_virtual_stages_with_a_shared_layer_are_merged_and_match_one_rank(cli, trained, tmp_path, alone):
    done = cli("diff", alone, trained(tmp_path / "stages", "toy", "3"), "--json")
    assert done.status == 0, done.json["error"] or done.json["findings"]
    assert done.json["max_error"] < 1e-10 and done.json["compared"] == len(open_dump(alone).tensors)


def test_faults_on_two_stages_are_the_only_origins(cli, trained, tmp_path, alone):
    faulty = trained(tmp_path / "stages", "toy", "3", "fault", flags=("--isolate", alone))
    result = cli("diff", alone, faulty, "--json").json
    assert [(each["phase"], each["name"]) for each in result["findings"]] == [("forward", "3"), ("forward", "4")]


def test_a_pipeline_of_paddleformers_matches_its_plain_model(cli, trained, tmp_path):
    done = cli("diff", *(trained(tmp_path / ranks, "llama", ranks) for ranks in "12"), "--json")
    assert done.status == 0, done.json["error"] or done.json["findings"]
    assert done.json["max_error"] < 1e-10 and done.json["compared"] > 1000
