"""Take a pair that passes, change one thing at random, and `align diff` never exits with 0.

ALIGN_CHANGES=10000 pytest tests/compare/test_one_change.py    makes that many changes in place of 300.
"""

import json
import math
import os
import shutil
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

from alignment.compare.limits import LIMITS
from alignment.dump.dtypes import decode, encode, is_float, roundoff
from alignment.dump.keys import Key
from alignment.dump.writer import DumpWriter, Label, Place

CHANGES = int(os.environ.get("ALIGN_CHANGES", "300"))
FLOATS = ("float64", "float32", "bfloat16", "float16")
TERMS = ("loss", "mtp_1_loss", "aux_loss", "grad_norm")


def pick(random, items):
    items = list(items)
    return items[random.integers(len(items))]


def spoil(random, value, size):
    """A number that is wrong by `size` or more, or not finite."""
    if random.random() < 0.2:
        return pick(random, [math.nan, math.inf, -math.inf])
    return value + pick(random, [-1, 1]) * size * 10 ** random.uniform(0, 3)


def spoil_element(random, values, size):
    """One element that is no part of a mask."""
    values = np.array(values)
    index = pick(random, np.flatnonzero(np.abs(values.reshape(-1)) < 1e3))
    values.flat[index] = spoil(random, values.flat[index], size) if values.dtype.kind == "f" else values.flat[index] + 1
    return values


def ordinary_size(values):
    return float(np.abs(values[np.abs(values) < 1e3]).max())


def damage(random, path):
    content, how = bytearray(path.read_bytes()), pick(random, ["delete", "empty", "cut"])
    path.unlink()
    if how != "delete":
        path.write_bytes(content[: 0 if how == "empty" else random.integers(1, len(content) * 0.6)])


class Record(NamedTuple):
    rank: int
    key: Key
    dtype: str
    values: np.ndarray
    place: Place | None = None


class Dumps:
    """Two ranks that hold copies of the parameters and halves of the activations."""

    def __init__(self, train, random, side):
        seed, self.dtype = int(random.integers(1 << 30)), pick(random, FLOATS[:3])
        self.lr, mask = pick(random, [1e-3, 1e-5]), pick(random, [-1e4, -1e30, -math.inf])
        run = train(side, dtype=self.dtype, lr=self.lr, seed=seed)
        self.info, self.settings, self.records = run.info, run.settings, []
        own = np.random.default_rng([seed, ord(side)])
        for key, tensor in run.tensors.items():
            self.records += [Record(rank, key, tensor.dtype, tensor.read()) for rank in (0, 1)]
        for step in run.steps:
            self.records.append(
                Record(0, Key(step, 0, "batch", "input_ids"), "int64", random.integers(99, size=(2, 6)))
            )
            for kind, name in [("output", "net.proj"), ("output", "net.scores"), ("output_grad", "net.proj")]:
                values = random.normal(size=(2, 6, 6)) + own.normal(size=(2, 6, 6)) * roundoff(self.dtype) / 2
                values = np.where(np.triu(np.ones((6, 6)), 1), mask, values) if name == "net.scores" else values
                for rank in (0, 1):
                    place = Place((2, 6, 6), (rank, 0, 0))
                    self.records.append(Record(rank, Key(step, 0, kind, name), self.dtype, values[rank, None], place))
            for name in ("loss", "mtp_loss"):
                wide = "float64" if self.dtype == "float64" else "float32"
                self.records.append(Record(1, Key(step, None, "loss", name), wide, np.asarray(random.uniform(1, 9))))

    def write(self, path):
        for rank in (0, 1):
            writer = DumpWriter(path, rank=rank, world_size=2, run="run")
            for each in self.records:
                if each.rank == rank:
                    writer.add(Label(each.key, each.dtype, place=each.place), encode(each.values, each.dtype))
            writer.finish(self.info, self.settings)

    def _replace(self, chosen, **changes):
        """On every rank that holds a copy, so that the ranks still agree with each other."""
        self.records = [
            each._replace(**changes) if (each.key, each.place) == (chosen.key, chosen.place) else each
            for each in self.records
        ]

    def _spoilt(self, random, chosen):
        size = 4 * LIMITS.get(chosen.dtype, 0) * max(ordinary_size(chosen.values), 3.0 * bool(chosen.place))
        if chosen.key.kind == "updated":  # a share of the step, far below the limit for the weight itself
            size = self.lr * {"float64": 1e-6, "float32": 0.1, "bfloat16": 4.0}[self.dtype]
        return spoil_element(random, chosen.values, size)

    def element(self, random):
        chosen = pick(random, self.records)
        self._replace(chosen, values=self._spoilt(random, chosen))

    def loss_term(self, random):
        chosen = pick(random, (each for each in self.records if each.key.kind == "loss"))
        match pick(random, ["wrong", "dropped", "added"]):
            case "wrong":
                self._replace(chosen, values=self._spoilt(random, chosen))
            case "dropped":
                self.records = [each for each in self.records if each.key != chosen.key]
            case "added":
                self.records.append(chosen._replace(key=chosen.key._replace(name="aux_loss")))

    def step(self, random):
        step = int(random.integers(1, 4))
        if random.random() < 0.5:
            self.records = [each for each in self.records if each.key.step != step]
        else:
            swap = {step: step % 3 + 1, step % 3 + 1: step}
            self.records = [
                each._replace(key=each.key._replace(step=swap.get(each.key.step, each.key.step)))
                for each in self.records
            ]

    def dtype_of_tensor(self, random):
        """Any other float, but for the two widenings that change nothing: of a scalar, and of a 16-bit activation."""
        chosen = pick(random, (each for each in self.records if is_float(each.dtype)))
        others = [dtype for dtype in FLOATS if dtype != chosen.dtype]
        if not chosen.values.shape:
            others = ["float16"] if self.dtype == "bfloat16" else ["float16", "bfloat16"]
        elif chosen.place and self.dtype == "bfloat16":
            others.remove("float32")
        dtype = pick(random, others)
        with np.errstate(over="ignore"):
            self.records = [
                each._replace(dtype=dtype, values=decode(encode(each.values, dtype), dtype))
                if each.key == chosen.key
                else each
                for each in self.records
            ]

    def rank(self, random):
        position = pick(
            random, (n for n, each in enumerate(self.records) if each.values.shape and is_float(each.dtype))
        )
        chosen = self.records[position]
        if chosen.place and random.random() < 0.5:
            del self.records[position]
        else:
            self.records[position] = chosen._replace(values=self._spoilt(random, chosen))

    def file(self, random, path):
        damage(random, pick(random, sorted(path.iterdir())))


class Log:
    def __init__(self, train, random, side):
        self.format = pick(random, ["megatron", "swift", "raw", "paddleformers", "trainer_state", "csv"])
        self.last = int(random.integers(3, 12))
        self.rows = {step: {name: round(random.uniform(1, 9), 3) for name in TERMS} for step in range(1, self.last + 1)}

    def write(self, path):
        path.mkdir(exist_ok=True)
        name, text = getattr(self, f"_{self.format}")()
        (path / name).write_text(text)

    def _lines(self, line):
        return "".join(f"{line(step, row)}\n" for step, row in self.rows.items())

    def _megatron(self):
        names = {"loss": "lm loss", "mtp_1_loss": "mtp_1 loss", "grad_norm": "grad norm"}

        def line(step, row):
            fields = "".join(f" {names.get(name, name)}: {value:.6E} |" for name, value in row.items())
            return f" iteration {step:4d}/{self.last:4d} |{fields}"

        return "train.log", self._lines(line)

    def _swift(self):
        return "logging.jsonl", self._lines(lambda step, row: json.dumps(row | {"iteration": f"{step}/{self.last}"}))

    def _raw(self):
        return "raw_loss.jsonl", self._lines(lambda step, row: json.dumps({"step": step} | row))

    def _paddleformers(self):
        def line(step, row):
            fields = "".join(f"{name}: {value:.8f}, " for name, value in row.items())
            return f"[2026-01-01 10:00:00,001] [    INFO] - {fields}global_step: {step}"

        return "workerlog.0", self._lines(line)

    def _trainer_state(self):
        history = [row | {"step": step} for step, row in self.rows.items()]
        return "trainer_state.json", json.dumps(
            {"global_step": self.last, "max_steps": self.last, "log_history": history}
        )

    def _csv(self):
        names = list(dict.fromkeys(name for row in self.rows.values() for name in row))
        lines = self._lines(lambda step, row: ",".join([str(step), *(repr(row[n]) if n in row else "" for n in names)]))
        return "losses.csv", ",".join(["step", *names]) + "\n" + lines

    def element(self, random):
        row, name = pick(random, self.rows.values()), pick(random, TERMS)
        row[name] = float(spoil(random, row[name], 0.01))

    def loss_term(self, random):
        name, rows = (
            pick(random, TERMS[:3]),
            [pick(random, self.rows.values())] if random.random() < 0.5 else self.rows.values(),
        )
        added = random.random() < 0.3
        for row in rows:
            if added:
                row["z_loss"] = 0.25
            else:
                del row[name]

    def step(self, random):
        step = pick(random, self.rows)
        if random.random() < 0.5:
            del self.rows[step]
        else:
            self.rows[step] = self.rows[step % self.last + 1]

    def file(self, random, path):
        damage(random, next(path.iterdir()))


class Folder:
    """A log beside arrays in several files and formats."""

    def __init__(self, train, random, side):
        self.log = Log(train, random, side)
        names = ["logits.npy", "deep/grads.npy", "scores.npz", "model.safetensors", "mtp.safetensors"]
        self.arrays = {name: random.normal(size=(5, 5)).astype(np.float32) for name in names}
        self.arrays["scores.npz"][np.triu_indices(5, 1)] = np.finfo(np.float32).min
        self.arrays["ids.npy"] = random.integers(99, size=7)

    def write(self, path):
        self.log.write(path)
        (path / "deep").mkdir()
        for name, values in self.arrays.items():
            if name.endswith(".safetensors"):
                save_file({name.partition(".")[0]: values}, path / name)
            else:
                np.save(path / name, values) if name.endswith(".npy") else np.savez(path / name, x=values)

    def element(self, random):
        name = pick(random, self.arrays)
        self.arrays[name] = spoil_element(random, self.arrays[name], 1e-3)

    def loss_term(self, random):
        pick(random, [self.log.element, self.log.loss_term])(random)

    def file(self, random, path):
        if random.random() < 0.7:
            damage(random, pick(random, sorted(each for each in path.rglob("*") if each.is_file())))
        else:
            name = pick(random, ["more.npy", "deep/more.pt", "more.bin", "more.pdparams", "more.safetensors"])
            shutil.copy(path / "logits.npy", path / name)


KINDS = [
    (subject, change)
    for subject in (Dumps, Log, Folder)
    for change in ("element", "loss_term", "step", "dtype_of_tensor", "rank", "file")
    if hasattr(subject, change)
]
ROUND = 5  # changes that are made to each passing pair, one at a time


@pytest.mark.parametrize(("subject", "change"), KINDS)
def test_one_change_never_passes(subject, change, train, cli, tmp_path):
    def make(seed, side):
        return subject(train, np.random.default_rng(seed), side)

    for number in range(math.ceil(CHANGES / len(KINDS) / ROUND)):
        seed, paths = [KINDS.index((subject, change)), number], {side: tmp_path / side for side in "ab"}
        for side, path in paths.items():
            make(seed, side).write(path)
        clean = cli("diff", *paths.values())
        assert clean.status == 0, (seed, clean)
        for attempt in range(ROUND):
            random = np.random.default_rng([*seed, attempt, 1])
            side, changed = pick(random, "ab"), tmp_path / "changed"
            run = make(seed, side)
            if change != "file":
                getattr(run, change)(random)
            run.write(changed)
            if change == "file":
                run.file(random, changed)
            done = cli("diff", *(paths | {side: changed}).values())
            assert done.status in (1, 2) and "internal error" not in done.err, (seed, attempt, done)
            shutil.rmtree(changed)
        for path in paths.values():
            shutil.rmtree(path)
