"""Run by either framework's Python: prints the habits of plain models under which capturing changes the weights."""

import contextlib
import copy
import importlib
import pickle
import sys

import alignment

framework, folder = importlib.import_module(sys.argv[1]), sys.argv[2]
nn, is_torch = framework.nn, sys.argv[1] == "torch"
Module = nn.Module if is_torch else nn.Layer


class Calls(Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def extend(members):
    members.append(members[0] * 2)


def pair(x):
    return x * x + x.sin(), x.cos() * x


class Model(Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.first, self.last = habit, nn.Linear(8, 8), nn.Linear(8, 8)
        self.relu = nn.Sequential(nn.ReLU(inplace=True) if is_torch else nn.ReLU())
        self.extend, self.pair = Calls(extend), Calls(pair)
        self.fourier = Calls(framework.fft.fft) if habit == "complex" else None
        self.table = nn.Embedding(5, 8, sparse=True)
        if habit == "scripted" and is_torch:
            self.last = framework.jit.script(self.last)

    def forward(self, x):
        x = self.first(x)
        if self.habit == "in_place":
            x = self.relu(x) + x
        elif self.habit == "list":
            self.extend(members := [x])
            x = members[-1]
        elif self.habit == "two_results":
            a, b = self.pair(x)
            x = a * b + x
        elif self.habit == "complex":
            x = self.fourier(x).abs()
        elif self.habit == "sparse":
            x = x + self.table(framework.arange(4) // 2)
        return self.last(x)


def trained(habit, *, captured):
    (framework.manual_seed if is_torch else framework.seed)(0)
    model = Model(habit)
    parameters = list(model.parameters())
    optimizer = framework.optim.SGD(parameters, 0.1) if is_torch else framework.optimizer.SGD(0.1, parameters)
    with alignment.capture_model(model, f"{folder}/{habit}") if captured else contextlib.nullcontext():
        for _ in range(2):
            model(x := framework.randn([3, 4, 8])).square().mean().backward()
            optimizer.step()
            if habit == "copied":
                twin = pickle.loads(pickle.dumps(model)) if is_torch else model
                with framework.no_grad():
                    twin = copy.deepcopy(twin)
                    twin.last.weight.zero_()
                    model.last.bias.add_(twin(x).mean([0, 1]))
    return [each.detach().numpy().tobytes() for each in parameters]


HABITS = ("in_place", "list", "two_results", "complex", "sparse", "scripted", "copied")
print([habit for habit in HABITS if trained(habit, captured=False) != trained(habit, captured=True)])
