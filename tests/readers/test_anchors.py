import numpy as np
import pytest

from alignment.dump.readers import ReadOptions, open_any

LOSSES = [5.1, 4.7, 3.3, 2.9]


def test_records_are_placed_by_counting(files):
    log = files.write("workerlog.0", files.anchors(np.arange(8).tolist(), rank=3))
    dump = open_any(log, ReadOptions(microbatches=2, order_a=("mtp", "main")))
    finals = [(key.step, key.micro, key.name) for key in dump.tensors if key.kind == "loss"]
    assert finals[:3] == [(1, 0, "final_loss.mtp.rank3"), (1, 0, "final_loss.rank3"), (1, 1, "final_loss.mtp.rank3")]
    assert finals[-1] == (2, 1, "final_loss.rank3")


@pytest.mark.parametrize("digits", [20, 6])
def test_hashes_prove_equal_bits_however_the_value_is_printed(files, diff, digits):
    a, b = files.write("a", files.anchors(LOSSES)), files.write("b", files.anchors(LOSSES, digits=digits))
    result = diff(a, b, "--gate", "bitwise", "--steps", 4)
    assert (result["status"], result["verdict"], result["evidence"], result["compared"]) == (0, "bitwise", "digests", 8)


MESSES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "colour": lambda text: text.replace("rank=", "\x1b[1;32mrank\x1b[0m="),
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "prefixes": lambda text: "".join(f"[default0]: 12: {line}\n" for line in text.splitlines()),
    "one line": lambda text: text.replace("\n", ""),
    "progress bars": lambda text: text.replace("\n", "\nTrain:  50%|█████     | 1/2\r"),
    "stray bytes": lambda text: b"\xff\x00\x80" + text.encode().replace(b"\n", b"\xc3\x00\n\xfe"),
    "interleaved": lambda text: "".join(sorted(text.splitlines(True), key=lambda line: "rank=0" in line)),
}


@pytest.mark.parametrize("mess", MESSES)
def test_a_messy_log_reads_like_a_clean_one(files, diff, mess):
    text = "".join(files.anchors([loss + rank], rank) for loss in LOSSES for rank in (0, 1))
    result = diff(files.write("a", text), files.write("b", MESSES[mess](text)))
    assert (result["verdict"], result["compared"]) == ("bitwise", 16)


def test_a_final_loss_one_ulp_apart_is_rounding_and_can_be_waived(files, diff):
    nudged = [np.nextafter(np.float32(loss), np.float32(9)) for loss in LOSSES]
    a, b = files.write("a", files.anchors(LOSSES)), files.write("b", files.anchors(LOSSES, final=nudged))
    assert (diff(a, b)["status"], diff(a, b)["verdict"]) == (0, "rounding")
    assert diff(a, b, "--gate", "bitwise")["status"] == 1
    waived = diff(a, b, "--gate", "bitwise", "--waive", "final_loss*: another order of summation")
    assert (waived["status"], waived["accepted"][0]["accepted"]) == (0, "another order of summation")


def test_differing_token_hashes_are_never_rounding(files, diff, refusal):
    a, b = files.write("a", files.anchors(LOSSES)), files.write("b", files.anchors([5.1, 4.7, 0, 2.9], final=LOSSES))
    assert "digests differ" in refusal(a, b)
    result = diff(a, b, "--gate", "bitwise", "--waive", "*: any")
    assert (result["status"], result["findings"][0]["step"]) == (1, 3)


def test_a_loss_beyond_the_limit_diverges(files, diff):
    result = diff(files.write("a", files.anchors(LOSSES)), files.write("b", files.anchors([5.1, 4.8, 3.3, 2.9])))
    assert (result["status"], result["findings"][0]["step"]) == (1, 2)


def test_other_padding_diverges(files, diff):
    text = files.anchors(LOSSES)
    assert diff(files.write("a", text), files.write("b", text.replace("[1, 6]", "[1, 8]")))["status"] == 1


@pytest.mark.parametrize("kind", ["per_token_loss: rank=0 shape=[1, 1]", "final_loss: rank=0 val=2.5"])
@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFC00000, 0x7FFFFFFF])
def test_the_hash_of_nan_does_not_pass(files, diff, kind, bits):
    line = f"{kind} md5={files.md5(np.uint32(bits).view(np.float32))}\n"
    assert diff(files.write("a", line), files.write("b", line))["status"] == 1


@pytest.mark.parametrize(
    ("value", "md5", "verdict"), [("2.5", "a", "bitwise"), ("2.5", "b", "rounding"), ("3.5", "a", "diverged")]
)
def test_hashes_that_fit_no_printed_value(files, diff, value, md5, verdict):
    a = files.write("a", f"final_loss: rank=0 val=2.5 md5={'a' * 32}\n")
    assert diff(a, files.write("b", f"final_loss: rank=0 val={value} md5={md5 * 32}\n"))["verdict"] == verdict


def test_the_order_of_mtp_losses(files, diff):
    a, b = files.write("a", files.anchors([4.7, 5.1, 2.9, 3.3])), files.write("b", files.anchors(LOSSES))
    assert diff(a, b, "--order-a", "mtp,main", "--order-b", "main,mtp")["verdict"] == "bitwise"
    forgotten = diff(a, b)
    assert forgotten["status"] == 1
    assert "--order-a" in forgotten["notes"]


def test_a_side_that_prints_only_the_main_loss(files, diff, refusal):
    a, b = files.write("a", files.anchors(LOSSES)), files.write("b", files.anchors(LOSSES[1::2]))
    assert "--order-a" in refusal(a, b)
    result = diff(a, b, "--order-a", "mtp,main")
    assert (result["verdict"], result["compared"]) == ("bitwise", 4)
    assert "mtp, which was not compared" in result["notes"]


@pytest.mark.parametrize(
    ("cut", "cause"), [(5, "line 8: an anchor is truncated"), (83, "rank 0 has 3 final_loss"), (150, "truncated")]
)
def test_logs_that_are_cut_alike(files, refusal, cut, cause):
    assert cause in refusal(*(files.write(name, files.anchors(LOSSES)[:-cut]) for name in "ab"), "-m", 2)


def test_a_longer_log_is_cut_only_past_the_required_steps(files, diff, refusal):
    a, b = files.write("a", files.anchors(LOSSES * 2)), files.write("b", files.anchors([*LOSSES, 5.1]))
    assert "truncated inside step 3" in refusal(a, b, "-m", 2)
    result = diff(a, b, "-m", 2, "--steps", 2)
    assert (result["verdict"], result["compared"]) == ("bitwise", 8)
    assert "steps after 2 were not compared" in result["notes"]


def test_steps_beyond_those_required_still_count(files, diff):
    a, b = files.write("a", files.anchors(LOSSES)), files.write("b", files.anchors([*LOSSES[:3], 1]))
    assert diff(a, b, "--steps", 2)["status"] == 1


def test_ranks_pair_in_order_and_none_may_be_missing(files, diff, refusal):
    for side, ranks in (("a", (0, 1)), ("b", (2, 3))):
        for place, rank in enumerate(ranks):
            files.write(f"{side}/workerlog.{rank}", files.anchors([loss + place for loss in LOSSES], rank))
    result = diff(files.path("a"), files.path("b"))
    assert (result["verdict"], result["compared"]) == ("bitwise", 16)
    assert "paired, in order, with ranks [2, 3]" in result["notes"]
    assert "is a log missing?" in refusal(files.path("a"), files.path("b/workerlog.2"))


def test_a_copied_log_counts_once_and_two_runs_are_refused(files, diff, refusal):
    for name in ("a/workerlog.0", "a/launch.out", "b/attempt_0/0/stdout.log"):
        files.write(name, files.anchors(LOSSES))
    a, b = files.path("a"), files.path("b")
    assert diff(a, b)["compared"] == 8
    assert "it ends at step 4" in refusal(a, a, "--steps", 8)
    files.write("b/attempt_1/0/stdout.log", files.anchors(LOSSES[:2]))
    assert "different anchors of rank 0" in refusal(a, b)


@pytest.mark.parametrize("shape", ["1, 0", "0, 512", "0", ""])
def test_an_empty_shape_proves_nothing(files, refusal, shape):
    text = files.anchors(LOSSES).replace("1, 6", shape)
    assert "empty shape" in refusal(files.write("a", text), files.write("b", text))


def test_a_nan_in_a_loss_that_only_one_side_prints(files, refusal):
    a, b = files.write("a", files.anchors([float("nan"), 4.7])), files.write("b", files.anchors([4.7]))
    assert "NaN or Inf" in refusal(a, b, "--order-a", "mtp,main")
