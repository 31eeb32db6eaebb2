"""What the audit finds in Megatron as it is shipped, from the Torch side alone."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.stack

NOT_CAUSAL = Path(__file__).parents[2] / "benchmarks/faults/patches/attention_not_causal.py"
SMALL = ["--side", "torch", "--set", "model.num_hidden_layers=2", "--set", "data.length=21", "--json"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found(exit_):
    """Each kind of module that fails, with the check and the file of its first finding."""
    assert exit_.status == 1, exit_.err
    firsts = {(each["audit"], each["name"].rpartition(".")[2]): each for each in reversed(exit_.json["findings"])}
    return {(*place, Path(each["source"]["torch"][0]["file"]).name) for place, each in firsts.items()}


def test_the_indexer_loss_counts_padding_and_mtp_is_scaled_by_microbatch(cli):
    assert found(cli("audit", "glm52", "--check", "padding", "--check", "microbatches", *SMALL)) == {
        ("padding", "indexer", "dsa_indexer_loss.py"),
        ("microbatches", "mtp_loss", "multi_token_prediction.py"),
    }


@pytest.mark.heavy
def test_plain_mla_lacks_a_sum_over_tensor_parallel_ranks(cli):
    exit_ = cli("audit", "deepseek_v3", "--check", "layout", *SMALL)
    assert found(exit_) == {("layout", "self_attn", "utils.py")}
    assert "never reduced over ranks" in exit_.json["findings"][0]["cause"]


def test_attention_that_is_not_causal(cli):
    exit_ = cli("audit", "glm45_air", "--check", "later_tokens", "--set", f"sides.torch.patch={NOT_CAUSAL}", *SMALL)
    assert found(exit_) == {("later_tokens", "self_attn", "fused_softmax.py")}


@pytest.mark.heavy
def test_a_model_without_such_bugs_passes_every_check(cli):
    exit_ = cli("audit", "glm45_air", "--json")
    assert exit_.status == 0, exit_.out
    assert len(exit_.json["checks"]) == 15
