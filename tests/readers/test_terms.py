"""Every loss term and norm, in every format that logs them."""

import json
import math

import numpy as np
import pytest

from alignment.dump.keys import Key
from alignment.dump.readers.terms import term_of
from alignment.dump.writer import DumpWriter, Label

TERMS = ["loss", "mtp_1_loss", "grad_norm"]


def changed(records, term, value, step=2):
    return [record | {term: value} if n == step else record for n, record in enumerate(records, 1)]


def without(records, term):
    return [{key: value for key, value in record.items() if key != term} for record in records]


@pytest.mark.parametrize("other", ["raw", "megatron", "events"])
def test_every_format_compares_with_others(files, diff, records, log_kind, other):
    result = diff(files.log(log_kind, "a", records), files.log(other, "b", records))
    assert (result["status"], result["compared"]) == (0, 9)
    assert (result["verdict"] == "bitwise") == (other == "raw" and log_kind in ("raw", "loss.json"))


@pytest.mark.parametrize("term", TERMS)
def test_a_nan_or_a_difference_in_any_term_diverges(files, diff, records, log_kind, term):
    a = files.log(log_kind, "a", records)
    for value in (math.nan, records[1][term] * 1.001):
        result = diff(a, files.log(log_kind, "b", changed(records, term, value)))
        assert (result["status"], result["differing"], result["findings"][0]["step"]) == (1, 1, 2)


def test_every_format_compares_with_a_dump(files, diff, records, log_kind):
    writer = DumpWriter(files.path("dump"))
    for step, record in enumerate(records, 1):
        numbers = {
            Key(step, 0, "loss", "mtp_loss"): record["mtp_1_loss"] - 1,
            Key(step, 1, "loss", "mtp_loss"): record["mtp_1_loss"] + 1,
            Key(step, None, "loss", "loss"): record["loss"],
            Key(step, None, "optimizer", "optimizer.grad_norm"): record["grad_norm"],
            Key(step, None, "optimizer", "optimizer.lr"): 0.1,
        }
        for key, number in numbers.items():
            writer.add(Label(key, "float32"), np.asarray(number, np.float32))
    writer.finish({"precision": "float32"})
    result = diff(files.path("dump"), files.log(log_kind, "same", records))
    assert (result["status"], result["compared"]) == (0, 9)
    for term in TERMS:
        assert diff(files.path("dump"), files.log(log_kind, "b", changed(records, term, 5.4321)))["differing"] == 1


def test_a_loss_term_on_one_side_only(files, diff, follow, records, log_kind):
    a, b = files.log(log_kind, "a", records), files.log("raw", "b", without(records, "mtp_1_loss"))
    result = follow(a, b)
    assert (result["status"], result["compared"]) == (0, 6)
    assert any("ignored as asked" in part and "mtp_1" in part for part in result["not_compared"])
    spoilt = files.log(log_kind, "nan", changed(records, "mtp_1_loss", math.nan))
    assert [diff(*pair)["status"] for pair in ((spoilt, b), (b, spoilt))] == [1, 1]


def test_a_norm_on_one_side_only_is_expected_only_of_the_same_format(files, diff, follow, records):
    a, bare = files.log("megatron", "a", records), without(records, "grad_norm")
    result = diff(a, files.log("paddleformers", "b", bare))
    assert result["status"] == 0
    assert any("grad_norm, which" in part for part in result["not_compared"])
    assert follow(a, files.log("megatron", "b", bare))["status"] == 0


def test_something_must_be_left_of_the_losses(files, refusal, records):
    a, b = (files.log("raw", name, records) for name in "ab")
    assert "no loss left" in refusal(a, b, "--ignore", "*loss")
    assert "not ignored" in refusal(a, b, "--ignore", "*")


@pytest.mark.parametrize("key", ["loss", "sft loss", "total loss"])
def test_megatron_lines_with_another_name_for_the_loss(files, diff, records, key):
    def log(name, records):
        return files.write(name, files.log("megatron", name, records).read_text().replace("lm loss", key))

    assert diff(log("a", records), log("b", records))["compared"] == 9
    assert diff(log("a", records), log("b", changed(records, "loss", 1.0)))["status"] == 1


def test_megatron_leaves_a_nan_out_of_its_line(files, diff, follow, refusal, records):
    def pair(*rows):
        return [files.log("megatron", name, list(rows)) for name in "ab"]

    assert diff(*pair({"loss": 2, "mtp_1_loss": 3}, {"loss": 1}))["status"] == 1
    assert follow(*pair({"loss": 2, "z_loss": 3}, {"loss": 1}))["status"] == 0  # which may as well be negative
    assert "hold no loss" in refusal(*pair({"grad_norm": 2}))
    line = " iteration 1/1 | lm loss: 2.500000E+00 | number of nan iterations:   1 |\n"
    assert diff(files.write("a", line), files.write("b", line))["status"] == 1


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("megatron", " validation loss at iteration 3 | lm loss value: {} | lm loss PPL: 2.2E+04 |\n"),
        ("paddleformers", "[    INFO] - eval_loss: {}, eval_runtime: 0.01\n"),
        ("swift", '{{"eval_loss": {}, "iteration": "3/3"}}\n'),
    ],
)
def test_evaluations_are_compared(files, diff, records, kind, line):
    text = files.log(kind, "plain", records).read_text()
    a, same, other = (files.write(n, text + line.format(x)) for n, x in (("a", 7.125), ("b", 7.125), ("c", 7.625)))
    assert (diff(a, same)["compared"], diff(a, other)["findings"][0]["tensor"]) == (10, "eval_loss")


@pytest.mark.parametrize("kind", ["raw", "swift", "paddleformers", "csv", "events"])
def test_a_small_term_is_not_taken_for_a_rounded_one(files, diff, kind):
    a, b = (files.log(kind, name, [{"loss": 2.5123, "z_loss": z}]) for name, z in (("a", 1e-5), ("b", 2e-5)))
    assert diff(a, b)["status"] == 1


def test_the_learning_rate_may_be_that_of_the_next_step(files, diff, follow):
    def log(kind, name, rates):
        return files.log(kind, name, [{"loss": 2.5, "learning_rate": rate} for rate in rates])

    used, coming = [4e-4, 3e-4, 2e-4], [3e-4, 2e-4, 1e-4]
    result = diff(log("swift", "a", used), log("paddleformers", "b", coming))
    assert (result["status"], result["compared"]) == (0, 3)
    assert diff(log("swift", "a", used), log("paddleformers", "b", [4e-3, 3e-3, 2e-3]))["status"] == 1
    assert diff(log("megatron", "a", used), log("megatron", "b", coming))["status"] == 1
    assert follow(log("csv", "a", used), log("csv", "b", coming))["status"] == 0


def test_swift_prints_four_digits_through_transformers(files, diff):
    console = files.write("a", "{'loss': '2.171', 'grad_norm': '3.518', 'global_step/max_steps': '1/1'}\n")
    assert diff(console, files.log("raw", "b", [{"loss": 2.1712184, "grad_norm": 3.5180006}]))["status"] == 0
    assert diff(console, files.log("raw", "b", [{"loss": 2.1732184, "grad_norm": 3.5180006}]))["status"] == 1


def test_terms_inside_a_record_and_a_list_of_records(files, diff):
    rows = [[{"step": 1, "loss": 2.5, "metrics": {"aux_loss": aux}}] for aux in (0.5, math.nan)]
    assert diff(*(files.write(name, json.dumps(each)) for name, each in zip("ab", rows, strict=True)))["status"] == 1


@pytest.mark.parametrize(
    ("term", "keys"),
    [
        ("loss", ["loss", "train/loss", "Loss/train"]),
        ("mtp_loss", ["mtp_1 loss", "mtp_1_loss", "train/mtp_1 loss", "mtp_loss"]),
        ("mtp_loss_2", ["mtp_2 loss", "mtp_loss_2"]),
        ("eval_loss", ["eval/loss", "val_loss", "lm loss validation"]),
        ("grad_norm", ["grad-norm", " grad norm", "global_norm", "optimizer.grad_norm"]),
        (None, ["loss scale", "lm loss vs samples", "loss_md5", "lm loss validation ppl", "epoch"]),
    ],
)
def test_the_names_of_terms(term, keys):
    assert {term_of(key) for key in keys} == {term}


def test_a_nan_in_one_of_two_records_of_a_step(files, diff, records):
    a = files.log("loss.json", "a", records)
    assert diff(a, files.write("b", json.dumps(json.loads(a.read_text()) | {"losses": [None] * 3})))["status"] == 1
