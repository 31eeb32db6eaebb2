import hashlib
import json

import numpy as np
import pytest

from alignment.dump.keys import Key
from alignment.dump.writer import DumpWriter, Label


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
