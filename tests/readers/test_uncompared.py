"""Numbers outside the usual terms and step lines: each is compared or listed, and a NaN never passes."""

import json
import math

import numpy as np
import pytest


def with_field(records, key, value):
    return [record | {key: value} for record in records]


def folders(files, records, name, a, b):
    for side, content in (("a", a), ("b", b)):
        files.log("paddleformers", f"{side}/train.log", records)
        files.write(f"{side}/{name}", content)
    return files.path("a"), files.path("b")


@pytest.mark.parametrize("kind", ["megatron", "paddleformers", "swift console", "anchors"])
@pytest.mark.parametrize(
    "line", ["{{'test_loss': {}, 'epoch': 2}}", "[INFO] - router loss = {}", "step 2 Loss {}", "z_loss: tensor({})"]
)
def test_a_loss_outside_the_step_lines(files, diff, follow, records, kind, line):
    text = files.anchors([3, 2]) if kind == "anchors" else files.log(kind, "plain", records).read_text()
    a, b = (files.write(name, line.format(0.25) + "\n" + text) for name in "ab")
    result = diff(a, b)
    assert (result["status"], "outside its step lines" in "".join(result["not_compared"])) == (0, True)
    for value in ("nan", "-inf", "NaN"):
        assert follow(a, files.write("b", text + line.format(value) + "\n"))["status"] == 0


def test_a_nan_after_many_other_losses(files, follow, records):
    text = files.log("megatron", "a", records).read_text() + "aux_loss: 0.5\n" * 20_000
    names = "".join(f"layer_{n}_loss: nan\n" for n in range(30))
    assert follow(files.path("a"), files.write("b", text + names))["status"] == 0


def test_settings_and_sentences_are_no_nan(files, diff, records):
    text = "max_grad_norm: inf\nbest_loss: inf\nNote: NaN checks are off\ncheck_nan_inf=False\ntimeout=inf\n"
    assert diff(*folders(files, records, "workerlog.1", text, text))["status"] == 0


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("workerlog.2", "z_loss: 0.5\n", "z_loss: nan\n"),
        ("stats.log", "largest gradient: 0.5\n", "largest gradient: nan\n"),
        ("logits.log", "tensor([0.5, 1.0])\n", "tensor([0.5, nan])\n"),
        ("scores.yml", "accuracy: 0.5\n", "accuracy: .nan\n"),
        ("final.toml", "val_loss = 0.5\n", "val_loss = 0.7\n"),
        ("layer_args.bin", np.ones(4).tobytes(), (-np.ones(4)).tobytes()),
        ("eval_results.json", '{"eval_accuracy": 0.5}', '{"eval_accuracy": NaN}'),
    ],
)
def test_a_file_is_not_harmless_by_its_name(files, diff, follow, records, name, good, bad):
    assert diff(*folders(files, records, name, good, good))["status"] == 0
    assert follow(*folders(files, records, name, good, bad))["status"] == 0


@pytest.mark.parametrize("key", ["eval_loss", "train_loss"])
def test_a_summary_is_compared(files, diff, records, key):
    def status(loss):
        a, b = (json.dumps({key: value, "eval_runtime": time}) for value, time in ((3.1234567, 1.5), (loss, 2.5)))
        return diff(*folders(files, records, "all_results.json", a, b))["status"]

    assert [status(loss) for loss in (3.1234569, 3.2, math.nan)] == [0, 1, 1]


@pytest.mark.parametrize("key", ["param_norm", "update_norm", "nll", "kl", "mtp_ce", "ppl"])
def test_norms_and_fields_like_a_loss_are_compared(files, diff, records, log_kind, key):
    a = files.log(log_kind, "a", with_field(records, key, 1.5))
    others = (files.log(log_kind, "b", with_field(records, key, value)) for value in (1.5, 1.6, math.nan))
    assert [diff(a, b)["status"] for b in others] == [0, 1, 1]


def test_perplexity_does_not_magnify_rounding(files, diff):
    a, b = (files.log("paddleformers", str(x), [{"loss": x, "ppl": math.exp(x)}]) for x in (11.5, 11.5002))
    assert diff(a, b)["status"] == 0


def test_a_nan_in_any_other_field(files, diff, follow, records, log_kind):
    a, b, c = (files.log(log_kind, str(x), with_field(records, "token_rate", x)) for x in (1.5, 2.5, math.nan))
    assert diff(a, b)["status"] == 0
    assert follow(a, c)["status"] == 0


@pytest.mark.parametrize(("key", "count"), [("global batch size", 32), ("number of skipped iterations", 0)])
def test_counts_are_compared_where_both_sides_log_them(files, diff, records, key, count):
    text = files.log("megatron", "bare", records).read_text()
    a, same, more = (
        files.write(name, text.replace(" |\n", f" | {key}: {n:3d} |\n"))
        for name, n in (("a", count), ("b", count), ("c", count + 1))
    )
    assert [diff(a, b)["status"] for b in (same, files.path("bare"), more)] == [0, 0, 1]


@pytest.mark.parametrize("write", [str, json.dumps])
def test_a_rate_with_more_than_eight_decimals(files, diff, write):
    def log(name, rate):
        rows = [{"loss": 2.5, "learning_rate": rate * n, "iteration": f"{n}/3"} for n in (1, 2, 3)]
        return files.write(name, "".join(write(row) + "\n" for row in rows))

    assert [diff(log("a", 5e-10), log("b", rate))["status"] for rate in (5e-10, 2e-9)] == [0, 1]
