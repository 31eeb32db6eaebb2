import hashlib
import json
import re
import shlex
import struct

import google_crc32c
import numpy as np
import pytest

from alignment.dump.keys import Key
from alignment.dump.writer import DumpWriter, Label


def _json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _rounded(record, digits):
    return {key: round(value, digits) for key, value in record.items()}


def _megatron_name(key):
    return {"loss": "lm loss", "mtp_1_loss": "mtp_1 loss"}.get(key, key.replace("_", " "))


def _megatron_line(step, planned, record):
    fields = "".join(f" {_megatron_name(key)}: {value:.6E} |" for key, value in record.items())
    return f" iteration {step:8d}/{planned:8d} | elapsed time per iteration (ms): 81.5 |{fields} loss scale: 1.0 |\n"


def _paddleformers_line(step, record):
    names = {"grad_norm": "global_norm", "mtp_1_loss": "mtp_1 loss"}
    first, *rest = (f"{names.get(key, key)}: {value}" for key, value in _rounded(record, 8).items())
    fields = ", ".join([first, f"global_step: {step}", *rest, "progress_or_epoch: 0.25"])
    return f"\x1b[32m[2026-01-02 03:04:05,678] [    INFO]\x1b[0m - {fields}\x1b[0m\n"


def _golden(records, planned):
    about = {"start_step": 1, "end_step": planned, "step_interval": max(np.diff([0, *records]).tolist())}
    names = {key: _megatron_name(key).replace("grad norm", "grad-norm") for key in next(iter(records.values()))}
    values = {key: {step: round(record[key], 5) for step, record in records.items()} for key in names}
    return json.dumps({name: about | {"values": values[key]} for key, name in names.items()})


def _loss_json(records, planned):
    events = [{"step": step} | record for step, record in records.items()]
    about = {"schema": "glm52-machine-loss/v1", "stage": "training_callback_complete", "events": events}
    return json.dumps(about | {"steps": list(records), "losses": [event["loss"] for event in events]}, indent=2)


def _csv(records, planned):
    rows = [["step", *next(iter(records.values()))], *([step, *record.values()] for step, record in records.items())]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def _event_file(records, planned):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    events = [field(3, b"brain.Event:2")] + [
        bytes([16, step]) + field(5, field(1, field(1, f"train/{key}".encode()) + b"\x15" + struct.pack("<f", value)))
        for step, record in records.items()
        for key, value in record.items()
    ]
    return b"".join(checked(struct.pack("<Q", len(event))) + checked(event) for event in events)


WRITERS = {
    "raw": lambda records, last: _json_lines({"step": n} | each for n, each in records.items()),
    "loss.json": _loss_json,
    "swift": lambda records, last: _json_lines(
        _rounded(r, 8) | {"iteration": f"{n}/{last}"} for n, r in records.items()
    ),
    "old swift": lambda records, last: _json_lines(_rounded(r, 8) | {"global_step": n} for n, r in records.items()),
    "swift console": lambda records, last: "".join(
        f"Train:  50%|###| 1/2\r{_rounded(r, 8) | {'global_step/max_steps': f'{n}/{last}'}}\n"
        for n, r in records.items()
    ),
    "megatron": lambda records, last: "".join(_megatron_line(n, last, each) for n, each in records.items()),
    "paddleformers": lambda records, last: (
        f"[    INFO] -   Total optimization steps = {last:,}\n"
        + "".join(_paddleformers_line(n, each) for n, each in records.items())
    ),
    "trainer_state": lambda records, last: json.dumps(
        {"log_history": [_rounded(each, 4) | {"step": n} for n, each in records.items()], "max_steps": last}, indent=2
    ),
    "golden": _golden,
    "csv": _csv,
    "events": _event_file,
}


def pytest_generate_tests(metafunc):
    if "log_kind" in metafunc.fixturenames:
        metafunc.parametrize("log_kind", WRITERS)


class Files:
    """Writes other tools' files as those tools do."""

    def __init__(self, root):
        self.root = root

    def path(self, name):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name, content):
        self.path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.path(name)

    @staticmethod
    def md5(values):
        return hashlib.md5(np.asarray(values, np.float32).tobytes()).hexdigest()

    def anchors(self, losses, rank=0, final=None, digits=20):
        """Two lines for each loss. `final` gives the final losses where they are not the tokens' mean."""
        lines = []
        for tokens, value in zip(losses, final or losses, strict=True):
            lines.append(f"per_token_loss: rank={rank} shape=[1, 6] md5={self.md5([tokens] * 6)}\n")
            lines.append(f"final_loss: rank={rank} val={float(np.float32(value)):.{digits}f} md5={self.md5(value)}\n")
        return "".join(lines)

    def losses(self, kind, name, losses, planned=None):
        """A loss file of `kind`. `losses` is a list from step 1, or a dict by step."""
        by_step = losses if isinstance(losses, dict) else dict(enumerate(losses, 1))
        by_step = {step: float(np.float32(loss)) for step, loss in by_step.items()}
        return self.write(name, getattr(self, f"_{kind}")(by_step, planned or max(by_step)))

    def _loss_json(self, losses, planned):
        about = {"schema": "glm52-machine-loss/v1", "framework": "torch"}
        return json.dumps(about | {"steps": list(losses), "losses": list(losses.values())}, indent=1)

    def _raw(self, losses, planned):
        return "".join(json.dumps({"step": step, "loss": loss, "lr": 0.1}) + "\n" for step, loss in losses.items())

    def _swift(self, losses, planned):
        rows = [{"loss": round(loss, 8), "grad_norm": 1.5, "iteration": f"{n}/{planned}"} for n, loss in losses.items()]
        rows += [{"eval_loss": 9.0, "iteration": f"{planned}/{planned}"}, {"last_model_checkpoint": None}]
        return "".join(json.dumps(row) + "\n" for row in rows)

    def _megatron(self, losses, planned):
        return "building GPT model ...\n" + "".join(
            f" [2026-01-02 03:04:05] iteration {step:8d}/{planned:8d} | consumed samples: {8 * step:12d} |"
            + ("" if np.isnan(loss) else f" lm loss: {loss:.6E} |")
            + " loss scale: 1.0 | grad norm: 1.500 | number of nan iterations:   0 |\n"
            for step, loss in losses.items()
        )

    def _golden(self, losses, planned):
        values = {str(step): "nan" if np.isnan(loss) else round(loss, 5) for step, loss in losses.items()}
        entry = {"start_step": 1, "end_step": planned, "step_interval": 1, "values": values}
        return json.dumps({"lm loss": entry, "iteration-time": {"values": {"1": 7.5}}}, indent=4)

    def log(self, kind, name, records, planned=None):
        """A file of `kind` with more than one term. `records` has, for each step, numbers by their usual names."""
        records = records if isinstance(records, dict) else dict(enumerate(records, 1))
        return self.write(name, WRITERS[kind](records, planned or max(records)))

    def arrays(self, name, **arrays):
        np.savez(self.path(name), **arrays)
        return self.path(name)

    def pickled(self, name, content):
        np.save(self.path(name), content)
        return self.path(name)

    def padiff(self, name, steps, model="Net", dtype="paddle.float32"):
        """For each step, the output of a layer that is called twice."""
        for step, output in enumerate(steps):
            folder = f"{name}/step_{step}/rank_0"
            entries = []
            for number, array in enumerate((output, np.ones_like(output))):
                np.save(self.path(f"{folder}/tensors/tensor_{number}.npy"), array)
                entries.append({"path": f"/elsewhere/{folder}/tensors/tensor_{number}.npy", "dtype": dtype})
            layer = {"route": f"{model}.linear", "fwd_outputs": entries[:1], "bwd_grads": entries[1:], "children": []}
            root = {"route": model, "fwd_outputs": entries[1:], "bwd_grads": [], "children": [layer, layer]}
            self.write(f"{folder}/report.json", json.dumps({"model_name": model, "tree": [root]}))
        return self.path(name)

    def dump(self, name, losses, **options):
        writer = DumpWriter(self.path(name), **options)
        for step, loss in enumerate(losses, 1):
            for micro in range(2):
                output = np.arange(600, dtype=np.float32).reshape(2, 10, 30) + micro
                writer.add(Label(Key(step, micro, "output", "model.norm"), "float32", "decoder.final_norm"), output)
            writer.add(Label(Key(step, None, "loss", "loss"), "float32"), np.asarray(loss, np.float32))
        writer.finish({"precision": "float32"})
        return self.path(name)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def records():
    """Three steps of a run with MTP."""
    rows = [(10.933931, 11.204518, 3.1234567), (9.4213457, 10.871234, 2.7654321), (8.0123453, 9.912345, 1.9182736)]
    return [dict(zip(("loss", "mtp_1_loss", "grad_norm"), np.float32(row).tolist(), strict=True)) for row in rows]


@pytest.fixture
def diff(cli):
    """`align diff --json`, whose record also gets the exit `status` and its notes as one text."""

    def call(*words):
        done = cli("diff", *words, "--json")
        assert "internal error" not in done.err
        return done.json | {"status": done.status, "notes": "\n".join(done.json.get("notes", ()))}

    return call


@pytest.fixture
def refusal(diff):
    """The message with which `align diff` exits 2."""

    def call(*words):
        result = diff(*words)
        assert (result["status"], result["verdict"]) == (2, "error")
        return result["error"]

    return call


@pytest.fixture
def follow(diff):
    """The result once each piece of advice in the refusals has been followed, word for word."""

    def call(*words):
        result = diff(*words)
        assert result["status"] == 2
        for _ in range(3):
            advice = re.findall(
                r"pass ((?:--[a-z0-9-]+(?:[ =](?:'[^']*'|\d+|(?<=ignore[ =])\S+))? ?)+)", result["error"]
            )
            assert advice, result["error"]
            words += tuple(word for each in advice for word in shlex.split(each))
            if (result := diff(*words))["status"] != 2:
                break
        return result

    return call
