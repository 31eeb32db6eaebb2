"""The commands' own output: colour, locales, secrets and suggestions."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

from alignment.errors import did_you_mean

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
NAME = "层😀"
COMMANDS = [
    ["diff", "a.npz", "b.npz"],
    ["check", "paddle.yaml", "swift.yaml"],
    ["report", "result"],
    ["run", "glm52", "--set", "sides.paddle.patch=absent.py"],
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    values = np.arange(1, 5, dtype="float32")
    for name, first in (("a", values), ("b", 2 * values), ("near", np.nextafter(values, 9))):
        np.savez(name, **{NAME: first, "same": values})
    paddle = f'stage: SFT\nmax_steps: 9\nmax_seq_len: 64\nper_device_train_batch_size: 1\nodd: "{NAME}\\e[31m"\n'
    (tmp_path / "paddle.yaml").write_text(paddle, encoding="utf-8")
    (tmp_path / "swift.yaml").write_text("train_iters: 9\nmax_length: 64\nglobal_batch_size: 2\n")
    assert cli("diff", "a.npz", "b.npz", "--out", "result").status == 1


def in_ascii(*words):
    command = [sys.executable, "-m", "alignment", *words]
    return subprocess.run(command, env=os.environ | ASCII, capture_output=True, check=False)


@pytest.mark.parametrize("words", [*COMMANDS[:3], ["show", "a.npz"]], ids=lambda words: words[0])
def test_a_command_survives_an_ascii_locale(cli, words):
    done = in_ascii(*words)
    assert (done.returncode, done.stderr) == (cli(*words).status, b"")
    assert words[0] == "report" or b"\\u5c42" in done.stdout


def test_json_keeps_its_values_in_an_ascii_locale():
    assert json.loads(in_ascii(*COMMANDS[0], "--json").stdout)["findings"][0]["tensor"] == NAME


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_colour_needs_a_terminal_and_no_no_color(cli, monkeypatch, words):
    def coloured():
        done = cli(*words)
        assert "\x1b[31m" not in done.out
        return "\x1b" in done.out + done.err

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert not coloured()
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert coloured()
    monkeypatch.setenv("NO_COLOR", "1")
    assert not coloured()


def test_an_error_message_lets_no_escape_code_through(cli):
    assert cli("run", "no\x1b[2Jsuch.yaml").err == "align: no?[2Jsuch.yaml: no such case file\n"


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_an_input_error_is_only_its_message(cli, flags):
    verdict, message = cli(*COMMANDS[3], *flags).err.split("\n\n")
    assert verdict == "glm52  ERROR  could not compare" and "absent.py" in message and message.count("\n") == 1


def test_the_flags_that_diff_and_check_offer_work(cli):
    bitwise = ["diff", "a.npz", "near.npz", "--gate", "bitwise"]
    offered = cli(*bitwise).out.splitlines()[-1].replace("TENSOR", NAME)
    assert cli(*bitwise, *shlex.split(offered)).status == 0
    *_, ignore, _, run = cli(*COMMANDS[1]).out.splitlines()
    before, after = (cli(*COMMANDS[1], *more, "--json").json["findings"] for more in ([], shlex.split(ignore)))
    assert after == before[1:] and run.strip() == "align run swift.yaml paddle.yaml"


@pytest.mark.parametrize(
    "override",
    [
        "sides.torch.options.hub_token=hf_abcdefgh",
        "sides.torch.options={hub_token: hf_abcdefgh}",
        'sides.torch.options={"more": {"api_key":"hf_abcdefgh"}}',
        "sides.torch.options.hub_token=[hf_abcdefgh",
        "sides.nobody.options.hub_token=hf_abcdefgh",
    ],
)
def test_a_secret_option_is_neither_printed_nor_saved(cli, tmp_path, override):
    done = cli(*COMMANDS[3], "--set", override, "--json", "--verbose", "--out", "run")
    saved = [path.read_text() for path in tmp_path.glob("run/re*.*")]
    assert "<redacted>" in done.out and not any("abcdefgh" in text for text in (done.out, done.err, *saved))


def test_an_option_that_only_speaks_of_tokens_stays_in_the_rerun_command(cli):
    override = "sides.torch.options.moe_token_dispatcher_type=alltoall"
    assert cli(*COMMANDS[3], "--set", override, "--json").json["rerun"].endswith(override)


@pytest.mark.parametrize(
    ("word", "known", "offered"),
    [
        ("stpes", "steps", True),
        ("Weight-Decay", "weight_decay", True),
        ("wieght_decya", "weight_decay", True),
        ("max_lr", "min_lr", False),
        ("lr_max_ratio", "lr_min_ratio", False),
        ("dp", "tp", False),
        ("num_layers", "num_labels", False),
        ("context_parallel_size", "expert_parallel_size", False),
        ("steps", "steps", False),
    ],
)
def test_only_a_misspelling_gets_a_suggestion(word, known, offered):
    assert bool(did_you_mean(word, [known])) is offered


@pytest.mark.parametrize(
    ("override", "ending"),
    [
        ("data.stepz=1", "unknown key data.stepz"),
        ("sides.torch.bakend=x", "did you mean 'backend'?"),
        ("sides.torch.parallel.vp=2", "unknown key sides.torch.parallel.vp"),
        ("known=[{name: a, reason: b, cuase: c}]", "did you mean 'cause'?"),
    ],
)
def test_a_suggested_key_is_one_that_could_stand_in_that_place(cli, override, ending):
    assert cli("run", "glm52", "--set", override).err.rstrip().endswith(ending)
