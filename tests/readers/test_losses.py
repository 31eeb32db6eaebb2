import itertools
import json

import pytest

LOSSES = [10.933931, 9.4213457, 8.0123453]
EXACT, ROUNDED = ["loss_json", "raw"], ["swift", "megatron", "golden"]
KINDS = EXACT + ROUNDED


@pytest.mark.parametrize(("one", "other"), list(itertools.combinations_with_replacement(KINDS, 2)))
def test_any_two_kinds_compare_and_rounded_numbers_are_never_bitwise(files, diff, one, other):
    a, b = files.losses(one, "a", LOSSES), files.losses(other, "b", LOSSES)
    exact = {one, other} <= set(EXACT)
    result = diff(a, b, "--gate", "bitwise")
    expected = (0, "bitwise", "numbers") if exact else (1, "rounding", "rounded")
    assert (result["status"], result["verdict"], result["evidence"]) == expected
    assert diff(a, b, "--steps", 3)["status"] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_file_against_a_side_of_a_run(files, diff, kind):
    side = files.dump("torch/dump", LOSSES).parent
    result = diff(side, files.losses(kind, "same", LOSSES))
    assert (result["verdict"], result["compared"]) == ("bitwise" if kind in EXACT else "rounding", 3)
    assert "only loss could be compared" in result["notes"]
    moved = diff(side, files.losses(kind, "moved", [10.933931, 9.43, 8.0123453]))
    assert (moved["status"], moved["findings"][0]["step"]) == (1, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_gaps_and_short_runs_never_pass(files, diff, refusal, kind):
    def pair(losses):
        return (files.losses(kind, name, losses) for name in "ab")

    assert diff(*pair([3, float("nan"), 1]))["status"] == (2 if kind == "golden" else 1)
    assert "step 2 is missing" in refusal(*pair({1: 3, 3: 1}))
    assert "step 1 is missing" in refusal(*pair({2: 3, 3: 1}))
    assert "4 steps are required" in refusal(*pair(LOSSES), "--steps", 4)
    assert "ends at step 2" in refusal(files.losses(kind, "a", LOSSES), files.losses(kind, "b", LOSSES[:2]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_inside_a_number(files, refusal, kind):
    whole = files.losses(kind, "a", LOSSES)
    cut = files.write("b", whole.read_text().partition("8.012")[0] + "8.01")
    assert str(cut) in refusal(whole, cut)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(files, diff, kind, encoding):
    clean = files.losses(kind, "a", LOSSES)
    saved = files.write("b", f"\x1b[0m{clean.read_text()}\n".replace("\n", "\r\n").encode(encoding))
    assert diff(clean, saved)["max_error"] == 0


@pytest.mark.parametrize("kind", ["swift", "megatron"])
def test_logs_that_stop_before_their_own_last_step(files, diff, refusal, kind):
    a, b = (files.losses(kind, name, LOSSES, planned=100) for name in "ab")
    assert "ends at step 3 of 100" in refusal(a, b)
    assert diff(a, b, "--steps", 3)["status"] == 0


@pytest.mark.parametrize(
    ("kind", "clean", "pasted"), [("megatron", " ", "\xa0"), ("raw", '"step": 1,', '"step": 1.0,')]
)
def test_text_that_went_through_a_browser_or_a_spreadsheet(files, diff, kind, clean, pasted):
    a = files.losses(kind, "a", LOSSES)
    assert diff(a, files.write("b", a.read_text().replace(clean, pasted)))["max_error"] == 0


def test_a_logging_interval(files, diff, refusal):
    a, b = (files.losses("swift", name, {1: 4, 5: 3, 10: 2, 12: 1}) for name in "ab")
    assert "only every 5 steps" in diff(a, b)["notes"]
    assert diff(a, b, "--steps", 12)["status"] == 0
    assert "13 steps are required" in refusal(a, b, "--steps", 13)
    assert "step 2 is missing" in refusal(a, files.losses("raw", "c", [1] * 12))
    assert "step 10 is missing" in refusal(*(files.losses("swift", n, {1: 4, 5: 3, 15: 2, 20: 1}) for n in "ab"))


def test_the_gradient_norm_shows_what_the_loss_hides(files, diff):
    a = files.losses("megatron", "a", LOSSES)
    result = diff(a, files.write("b", a.read_text().replace("1.500", "3.000")))
    assert (result["status"], result["findings"][0]["phase"]) == (1, "update")


def test_a_step_may_repeat_only_with_the_same_loss(files, diff, refusal):
    a, other = files.losses("megatron", "a", LOSSES), files.losses("megatron", "other", [1, 2, 3])
    assert diff(a, files.write("b", a.read_text() * 2))["status"] == 0
    assert "step 1 appears twice" in refusal(a, files.write("b", other.read_text() + a.read_text()))


def test_a_rounded_history_is_not_taken_for_raw_losses(files, diff):
    text = '{"step": 1, "loss": 10.9339}\n{"step": 2, "loss": 9.42}\n'
    assert diff(files.write("a.jsonl", text), files.write("b.jsonl", text))["verdict"] == "rounding"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"schema": "glm52-machine-loss/v2"}, "schema"),
        ({"stage": "step_end"}, "before training was complete"),
        ({"stage": "not_complete"}, "its stage is"),
        ({"stage": "warmup_complete"}, "its stage is"),
        ({"stage": None}, "its stage is"),
        ({"owning_cli_exit_code": 137}, "exit status 137"),
        ({"steps": [1, 2]}, "lists of one length"),
        ({"steps": [0, 1, 2]}, "a step is a whole number from 1"),
        ({"losses": [True, 1, 2]}, "expected a number"),
        ({"steps": [], "losses": []}, "holds no training loss"),
    ],
)
def test_a_doubtful_loss_json(files, refusal, change, cause):
    a = files.losses("loss_json", "a", LOSSES)
    assert cause in refusal(a, files.write("b", json.dumps(json.loads(a.read_text()) | change)))


def test_a_directory_is_read_by_what_both_sides_hold(files, diff):
    for side in "ab":
        files.losses("loss_json", f"{side}/loss.json", LOSSES)
    files.write("a/workerlog.0", files.anchors(LOSSES))
    result = diff(files.path("a"), files.path("b"))
    assert result["evidence"] == "numbers"
    assert "not compared: anchor log" in result["notes"]
    files.write("b/workerlog.0", files.anchors(LOSSES))
    assert diff(files.path("a"), files.path("b"))["compared"] == 3 * len(LOSSES)
