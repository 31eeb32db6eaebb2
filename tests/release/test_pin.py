import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.cli.main import main
from alignment.errors import AlignError
from alignment.launch.pins import fetch
from alignment.launch.pins.request import check, read_request

COMMIT, OTHER, DIGEST = "a" * 40, "b" * 40, "c" * 64
WHEEL = "mcore_bridge-0.0.0-py3-none-any.whl"


def assert_refused(receipt, stage, cause):
    assert (receipt["status"], receipt["stage"]) == ("failed", stage)
    assert cause in receipt["error"]


def test_a_wheel_is_built_from_the_pin_installed_and_imported(pin, fork, imported, envs, tmp_path):
    receipt = pin(f"mcore-bridge={fork.path}@{fork.old}", "--receipt", "copy.json")
    entry = receipt["components"]["mcore-bridge"]
    assert (receipt["version"], receipt["mode"], receipt["status"]) == (1, "pinned", "prepared")
    assert entry["requested_commit"] == entry["checked_out_commit"] == fork.old
    assert (entry["pairing"], len(entry["wheel_sha256"])) == ("proven", 64)
    assert imported() == "old"
    assert imported("paddle", "paddlepaddle") == "released"
    assert json.loads((tmp_path / "copy.json").read_text()) == receipt
    assert not (envs / "pin-work").exists()


def test_a_verified_wheel_named_0_0_0_is_legal_and_unproven(pin, fork, server, imported):
    wheel = server.publish()
    receipt = pin(f"mcore-bridge={fork.path}@{fork.new}", "--wheel", f"mcore-bridge={wheel.pinned}")
    entry = receipt["components"]["mcore-bridge"]
    assert (entry["version"], entry["wheel_sha256"], entry["pairing"]) == ("2.0.dev1", wheel.sha256, "unproven")
    assert imported() == "downloaded"


def test_a_pin_file_swaps_in_a_gpu_build_with_what_it_requires(
    pin, fork, server, imported, write_wheel, envs, tmp_path
):
    write_wheel(tmp_path / "index", "kernels", "3.0", "ORIGIN = 'required'")
    wheel = server.publish(name="paddlepaddle-gpu")
    paddle = {"repository": str(fork.path), "commit": fork.new, "sha256": wheel.sha256, "requires": ["kernels==3.0"]}
    file = tmp_path / "served/pins.yaml"
    file.write_text(json.dumps({"components": {"paddle": {**paddle, "wheel": f"builds/{wheel.path.name}"}}}))
    assert pin("--file", file)["status"] == "prepared"
    assert (imported("paddle", "paddlepaddle"), imported("paddle", "kernels")) == ("downloaded", "required")
    assert not list(envs.glob("paddle/lib/*/site-packages/paddlepaddle-1.0.dist-info"))


def test_each_request_undoes_the_one_before(pin, fork, imported, capsys):
    receipt = pin("--mode", "develop", f"mcore-bridge={fork.path}@develop")
    entry = receipt["components"]["mcore-bridge"]
    assert (entry["requested_commit"], entry["checked_out_commit"], entry["pairing"]) == (None, fork.new, "unproven")
    assert imported() == "new"
    pin(f"mcore-bridge={fork.path}@{fork.old}")
    assert main(["setup"]) == 0
    assert "torch: NOT the released versions" in capsys.readouterr().err
    assert imported() == "old"
    assert pin()["mode"] == "released"
    assert imported() == "released"


def test_a_commit_is_found_on_a_server_that_gives_out_only_branches(pin, fork, imported, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "protocol.version", "VALUE_0": "0"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    pin(f"mcore-bridge={fork.path}@{fork.old}")
    assert imported() == "old"


def test_a_wrong_commit_is_refused(pin, fork, envs):
    receipt = pin(f"mcore-bridge={fork.path}@{COMMIT}")
    assert_refused(receipt, "checkout", f"cannot check out {COMMIT}")
    assert receipt["components"]["mcore-bridge"]["checked_out_commit"] is None
    assert not (envs / "torch").exists()


def test_head_is_verified_after_checkout(pin, fork):
    receipt = pin(f"mcore-bridge={fork.path}@{fork.tag_object}")
    assert_refused(receipt, "checkout", f"HEAD is {fork.new}")
    entry = receipt["components"]["mcore-bridge"]
    assert (entry["requested_commit"], entry["checked_out_commit"]) == (fork.tag_object, fork.new)


def test_a_short_commit_is_refused(pin, fork):
    assert_refused(pin(f"mcore-bridge={fork.path}@{fork.new[:12]}"), "request", "is not 40 hex digits")


def test_a_bad_digest_is_refused(pin, fork, server, envs):
    wheel = server.publish()
    receipt = pin(f"mcore-bridge={fork.path}@{fork.new}", "--wheel", f"mcore-bridge={wheel.url}#sha256={DIGEST}")
    assert_refused(receipt, "digest", f"has sha256 {wheel.sha256}, and its pin is {DIGEST}")
    assert not (envs / "torch").exists()


def test_a_wheel_of_something_else_is_refused(pin, fork, server):
    wheel = server.publish(name="ms-swift")
    receipt = pin(f"mcore-bridge={fork.path}@{fork.new}", "--wheel", f"mcore-bridge={wheel.pinned}")
    assert_refused(receipt, "digest", "holds ms-swift, not mcore-bridge")


def test_a_file_swapped_after_download_is_refused(pin, fork, server, envs, imported):
    first, second, swap = server.publish(), server.publish(name="ms-swift"), server.publish("swap", origin="swapped")

    def swap_the_first_while_the_second_downloads(path):
        for downloaded in envs.rglob(first.path.name):
            downloaded.write_bytes(swap.path.read_bytes())

    server.on_request = swap_the_first_while_the_second_downloads
    sources = [f"{name}={fork.path}@{fork.new}" for name in ("mcore-bridge", "ms-swift")]
    receipt = pin(*sources, "--wheel", f"mcore-bridge={first.pinned}", "--wheel", f"ms-swift={second.pinned}")
    assert_refused(receipt, "digest", f"changed before its install: sha256 {first.sha256}, and now {swap.sha256}")
    assert not list(envs.glob("torch/lib/*/site-packages/mcore_bridge-2*"))
    assert main(["setup"]) == 0
    assert imported() == "released"


def test_a_failed_clone_stops_everything_and_is_reported_as_that(pin, fork, envs, capsys):
    receipt = pin(f"megatron=absent@{COMMIT}", f"mcore-bridge={fork.path}@{fork.new}")
    assert_refused(receipt, "clone", "megatron: cannot clone")
    assert "align: megatron: cannot clone" in capsys.readouterr().err
    assert receipt["components"]["mcore-bridge"]["checked_out_commit"] is None
    assert not (envs / "torch").exists()


def test_a_failed_build_is_refused(pin, git, tmp_path):
    (tmp_path / "broken").mkdir()
    git("broken", "init", "-q")
    git("broken", "commit", "-qm", "empty", "--allow-empty")
    assert_refused(pin(f"megatron=broken@{git('broken', 'rev-parse', 'HEAD')}"), "build", "build failed")


def test_nothing_left_by_a_develop_run_serves_a_pinned_one(pin, fork, server, envs, tmp_path, imported):
    moving = server.publish("develop/latest", origin="develop")
    components = {"mcore-bridge": {"repository": str(fork.path), "wheel": moving.url}}
    (tmp_path / "left.yaml").write_text(json.dumps({"mode": "develop", "components": components}))
    assert pin("--file", "left.yaml")["mode"] == "develop"
    assert imported() == "develop"

    receipt = pin("--file", "left.yaml", "--mode", "pinned")
    for cause in ("needs a full 40-hex commit", "needs the wheel's sha256", "is an address whose content changes"):
        assert_refused(receipt, "request", cause)

    leftover = envs / "pin-work/mcore-bridge/wheel" / moving.path.name
    leftover.parent.mkdir(parents=True)
    leftover.write_bytes(moving.path.read_bytes())
    gone = moving.pinned.replace("develop/latest", "gone")
    receipt = pin(f"mcore-bridge={fork.path}@{fork.new}", "--wheel", f"mcore-bridge={gone}")
    assert_refused(receipt, "download", "404")

    assert pin("--file", "left.yaml", "--mode", "pinned", f"mcore-bridge={fork.old}")["status"] == "prepared"
    assert imported() == "old"


def test_an_interrupt_leaves_a_receipt(envs, fork, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(fetch, "build", interrupt)
    assert main(["pin", f"mcore-bridge={fork.path}@{fork.new}"]) == 2
    receipt = json.loads((envs / "pin-receipt.json").read_text())
    assert (receipt["status"], receipt["stage"]) == ("unfinished", "build")


def test_a_users_own_interpreter_is_never_pinned(pin, fork, monkeypatch):
    monkeypatch.setenv("ALIGN_TORCH_PYTHON", "python")
    assert_refused(pin(f"mcore-bridge={fork.path}@{fork.new}"), "request", "ALIGN_TORCH_PYTHON is set")


def test_secrets_stay_out_of_the_receipt_and_the_log(pin, capsys):
    source = f"mcore-bridge=https://me:hunter2@127.0.0.1/fork@{COMMIT}"
    receipt = pin(source, "--wheel", f"mcore-bridge=http://127.0.0.1/{WHEEL}?token=hunter2#sha256={DIGEST}")
    assert_refused(receipt, "clone", "https://***@127.0.0.1/fork")
    assert "hunter2" not in json.dumps(receipt) + "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["megatrom=" + COMMIT], "did you mean 'megatron'"),
        (["--mode", "pined"], "--mode"),
        (["--mode", "pinned", "megatron="], "needs at least one"),
        (["--mode", "released", "megatron=" + COMMIT], "takes no pins"),
        (["megatron"], "needs a full 40-hex commit"),
        (["megatron=main"], "is not 40 hex digits"),
        (["megatron=git@host:fork"], "expected REPOSITORY@REVISION"),
        (["megatron=" + COMMIT, "megatron=" + OTHER], "given twice"),
        (["--mode", "develop", "megatron=--all"], "is not a branch name"),
        (["paddle=" + COMMIT], "give its wheel"),
        (["--file", "absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_a_bad_request_is_refused_with_a_receipt(pin, arguments, cause):
    assert_refused(pin(*arguments), "request", cause)


@pytest.mark.parametrize(
    ("folder", "moves"),
    [
        ("Fleet/develop/latest", True),
        ("CodeSync/develop", True),
        ("%6Catest", True),
        (f"develop/{OTHER}", True),
        (f"develop/{COMMIT}", False),
        ("developer/cu130", False),
    ],
)
def test_moving_addresses(folder, moves):
    wheel = f"mcore-bridge=http://127.0.0.1/{folder}/{WHEEL}#sha256={DIGEST}"
    with pytest.raises(AlignError, match="address whose content changes") if moves else contextlib.nullcontext():
        check(read_request(None, None, [f"mcore-bridge={COMMIT}"], [wheel]))


def test_the_caller_overrules_the_file(tmp_path):
    file = tmp_path / "pins.yaml"
    saved = f"components:\n  megatron: {{repository: fork, commit: {COMMIT}, wheel: {WHEEL}, sha256: {DIGEST}}}\n"
    file.write_bytes(b"\xef\xbb\xbf" + saved.replace("\n", "\r\n").encode())
    same, other = (read_request(file, None, [f"megatron={c}"], []).components["megatron"] for c in (COMMIT, OTHER))
    assert (same.repository, same.wheel) == (str(tmp_path / "fork"), (tmp_path / WHEEL).as_uri())
    assert (other.repository, other.commit, other.wheel, other.sha256) == (same.repository, OTHER, None, None)
    assert read_request(file, "released", [], []).components == {}
    file.write_text("mode: released\n" + saved)
    with pytest.raises(AlignError, match="takes no pins"):
        check(read_request(file, None, [], []))


_TEXT = st.lists(st.sampled_from([*"@:/#=[ -?", "http://", "sha256=", ".whl", COMMIT, DIGEST, "x"]), max_size=7)


@settings(derandomize=True, deadline=None, database=None)
@given(_TEXT.map("".join), _TEXT.map("".join))
def test_whatever_mode_pinned_accepts_is_fully_pinned(source, wheel):
    try:
        request = read_request(None, "pinned", [f"megatron={source}"], [f"megatron={wheel}"])
        check(request)
    except AlignError:
        return
    assert request.components["megatron"].commit == COMMIT
    assert not request.components["megatron"].wheel or request.components["megatron"].sha256 == DIGEST
