"""A small trainer in numpy that writes real dumps, and can be isolated against another's."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest

from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.compare.coverage import row_gaps
from alignment.compare.diff import diff_dumps
from alignment.compare.policy import KnownDivergence, Policy, Waiver
from alignment.compare.verdict import decide
from alignment.dump.keys import SUMMARY_KINDS, Key
from alignment.dump.reader import open_dump
from alignment.dump.writer import DumpWriter, Label
from alignment.errors import AlignError
from alignment.run.diagnosis import Diagnostician

WIDTH, TOKENS, ROUTER = 6, 8, "model.layers.1.gate"
MODULES = (
    "model.embed",
    "model.layers.0.up",
    "model.layers.0.down",
    ROUTER,
    "model.layers.2.up",
    "model.layers.2.down",
)
USUAL = {
    "lacks": "nothing",
    "frozen": (),
    "counts": (3, 7),  # of the tokens that count, in each microbatch
    "by_tokens": True,
    "scale": 1.0,
    "aux": 0.0,
    "reports_aux": True,
    "aux_in_each": False,
    "aux_flows": True,
    "clip": lambda norm: min(1.0, 0.1 / (norm + 1e-6)),
    "float32_scalars": False,
    "info": {},
    "change": lambda key: 1.0,  # a factor on any tensor
    "obeys": True,  # whether it reweighs its microbatches when asked to
}


class Trainer:
    def __init__(self, folder, options, steps, captured, against=None, reweigh=()):
        self.o, self.captured, self.against = SimpleNamespace(**USUAL | options), captured, against
        self.writer, self.reweigh = DumpWriter(folder), {each[:2]: each[2] for each in reweigh if self.o.obeys}
        weights = {name: np.random.default_rng(n).normal(0, 0.5, (WIDTH, WIDTH)) for n, name in enumerate(MODULES)}
        self.weights = {name: each for name, each in weights.items() if not re.match(self.o.lacks, name)}
        self.trained = [name for name in self.weights if name not in self.o.frozen]
        self.moments = dict.fromkeys(self.trained, (0.0, 0.0))
        for self.step in range(1, steps + 1):
            self.update(self.backpropagate())
        info = {"side": folder.name.partition(".")[0], "precision": "lifted", "isolated": bool(against), **self.o.info}
        optimizer = {"adam_beta1": 0.9, "adam_beta2": 0.95, "adam_eps": 1e-8, "weight_decay": 0.0}
        optimizer |= {"scalar_dtype": "float32"} if self.o.float32_scalars else {}
        roles = {f"{name}.weight": {"role": "trained" if name in self.trained else "frozen"} for name in self.weights}
        self.writer.finish(info | {"reweighed": bool(self.reweigh)}, {"optimizer": optimizer}, parameters=roles)

    def tap(self, kind, name, values, micro=None, owner=None):
        key = Key(self.step, micro, kind, name)
        values = np.asarray(values if kind == "choice" else values * self.o.change(key))
        if kind in SUMMARY_KINDS or self.step in self.captured:
            axes = (1,) if micro is not None and values.ndim > 1 else ()
            self.writer.add(Label(key, values.dtype.name, sequence_axes=axes, owner=owner), values)
        pinned = self.against and self.step in self.captured and self.against.tensors.get(key)
        return pinned.read() if pinned and kind != "loss" and name != "loss" else values

    def backpropagate(self):
        o, grads, loss = self.o, dict.fromkeys(self.trained, 0.0), 0.0
        if self.step - 1 not in self.captured:
            self.weights = {name: self.tap("weight", f"{name}.weight", each) for name, each in self.weights.items()}
        for micro, count in enumerate(o.counts):
            x, inputs = np.random.default_rng([self.step, micro]).normal(size=(1, TOKENS, WIDTH)), {}
            for name, weight in self.weights.items():
                inputs[name] = self.tap("input", name, x, micro)
                x = self.tap("output", name, inputs[name] @ weight, micro)
                if name == ROUTER:
                    self.tap("choice", name, x.argmax(-1)[..., None], micro)
                    scores = inputs[name] @ weight
            mask = (np.arange(TOKENS) < count)[None] * 1.0
            per_token = self.tap("output", "loss.per_token", (x**2).sum(-1) * mask, micro, "loss")
            share = o.scale * (count / sum(o.counts) if o.by_tokens else 1 / len(o.counts))
            aux, aux_weight = (scores**2).mean(), o.aux / share if o.aux_in_each else o.aux
            aux_weight *= o.aux_flows
            if o.aux and o.reports_aux:
                aux = self.tap("loss", "aux_loss", aux, micro)
            self.tap("loss", "objective", per_token.sum() / count + aux_weight * aux, micro)
            loss += per_token.sum() / sum(o.counts)
            share = self.tap("output_grad", "loss", share, micro, "loss") * self.reweigh.get((self.step, micro), 1.0)
            grad = 2 * x * self.tap("output_grad", "loss.per_token", mask, micro, "loss")[..., None]
            names = list(itertools.dropwhile(lambda name: name not in self.trained, self.weights))
            for name in reversed(names):
                grad = self.tap("output_grad", name, grad, micro)
                grad = grad + (name == ROUTER) * aux_weight * count * 2 * scores / scores.size
                if name in self.trained:
                    grads[name] += inputs[name][0].T @ grad[0] * share / count
                if name != names[0]:
                    grad = self.tap("input_grad", name, grad @ self.weights[name].T, micro)
        self.tap("loss", "loss", loss)
        return {name: self.tap("grad", f"{name}.weight", grad) for name, grad in grads.items()}

    def update(self, grads):
        norm, narrow = np.sqrt(sum((each**2).sum() for each in grads.values())), self.o.float32_scalars
        factor = self.o.clip(self.tap("optimizer", "optimizer.grad_norm", norm)) if self.o.clip else 1.0
        factor, lr = self.tap("optimizer", "optimizer.clip_factor", factor), self.tap("optimizer", "optimizer.lr", 0.01)
        lr, first, second = (float(np.float32(each)) if narrow else each for each in (lr, 0.9, 0.95))
        for name, weight in self.weights.items():
            if name in grads:
                (mean, square), grad = self.moments[name], grads[name] * factor
                mean, square = first * mean + (1 - first) * grad, second * square + (1 - second) * grad**2
                self.moments[name] = mean, square
                weight = weight - lr * mean / (1 - first**self.step) / (
                    np.sqrt(square / (1 - second**self.step)) + 1e-8
                )
            self.weights[name] = self.tap("updated", f"{name}.weight", weight)


def paired(a, b):
    """Taps that only one side has are set aside."""
    for dump, names in zip((a, b), [{key[2:] for key in each.tensors} for each in (b, a)], strict=True):
        alone = [key for key in dump.tensors if key[2:] not in names and key.kind in SUMMARY_KINDS]
        dump.unpaired |= {key: dump.tensors.pop(key) for key in alone}
    return a, b


class Sides:
    """Two trainers, each with its departures from the usual one."""

    def __init__(self, folder, torch, paddle, steps=3, captured=(1, 2, 3)):
        self.folder, self.options, self.steps, self.captured = (
            folder,
            {"torch": torch, "paddle": paddle},
            steps,
            captured,
        )
        self.requests = []

    def train(self, name, steps=None, captured=None, **isolation):
        folder, side = self.folder / f"{name}.{len(list(self.folder.iterdir()))}", name.partition(".")[0]
        Trainer(folder, self.options[side], steps or self.steps, captured or self.captured, **isolation)
        return open_dump(folder)

    def diff(self, *, isolated=False, **options):
        a = self.train("torch")
        return diff_dumps(*paired(a, self.train("paddle", against=a if isolated else None)), **options)

    def run(self, known=(), waive=(), gate="rounding"):
        def serve(request, *traced):
            if traced:
                raise AlignError("numpy has no operations to trace")
            self.requests.append(request)
            steps = request.steps, request.job["steps"]
            dump = self.train(request.folder, *steps, against=request.against, reweigh=request.reweigh)
            return [paired(open_dump(free[request.side == "torch"].path), dump)[1]]

        sets = [f"train.steps={self.steps}", f"capture.steps={list(self.captured)}"]
        runner = SimpleNamespace(plan=make_plan(load_case("glm52", sets)), run=serve)
        waivers = [Waiver(**each, reason="why") for each in waive]
        policy = Policy(gate, waivers, [KnownDivergence(**each, reason="why") for each in known])
        dumps = dict(zip(self.options, free := paired(self.train("torch"), self.train("paddle")), strict=True))
        result = decide(Diagnostician(runner, policy).diagnose(dumps, dumps).comparison, policy)
        result.untested += row_gaps(result.rows)
        return result


@pytest.fixture
def sides(tmp_path):
    return lambda torch=None, paddle=None, **more: Sides(tmp_path, torch or {}, paddle or {}, **more)


@pytest.fixture(params=["run", "diff", "isolated diff"])
def compare(request, sides):
    """Each way to compare two trainers."""

    def compare(*options, **more):
        both = sides(*options, **more)
        return both.run() if request.param == "run" else both.diff(isolated=request.param != "diff")

    return compare
