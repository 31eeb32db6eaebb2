"""Whether gradients agree with a finite difference, for all modules at once. This file starts no run.

In an isolated run each module computes from given tensors. If each of those is moved a little, then for every module

    sum over its results of (gradient . change)  =  sum over its inputs and weights of (gradient . move)

holds if its backward pass is right. The difference between the two sums is the module's imbalance.
"""

from __future__ import annotations

import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from alignment.compare.shares import LOSS, OBJECTIVE, PER_TOKEN, value_of
from alignment.compare.tree import ROOT
from alignment.dump.dtypes import is_float
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.pairing.words import ancestors, template
from alignment.spec.job import IGNORED_LABEL

MOVE = 1e-7  # relative. Rounding and curvature then each leave an imbalance of about 1e-8 of its scale
LIMIT = 1e-6

_GRADIENTS = {"input": "input_grad", "output": "output_grad", "weight": "grad"}
_TOKENS = Key(1, None, "batch", "labels")


@dataclass
class Sums:
    """Of one module, in units of the step's loss."""

    results: float = 0.0
    inputs: float = 0.0
    weights: float = 0.0
    squares: float = 0.0  # of the size that each product has for a random move

    def __add__(self, other: Sums) -> Sums:
        return Sums(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def opposite(self) -> Sums:
        return Sums(-self.results, -self.inputs, -self.weights, self.squares)

    def mean_with(self, other: Sums) -> Sums:
        return Sums(*(each / 2 for each in vars(self + other).values()))

    @property
    def imbalance(self) -> float:
        return self.results - self.inputs - self.weights

    @property
    def error(self) -> float:
        """An estimate of the relative L2 error of the gradients."""
        return abs(self.imbalance) / math.sqrt(self.squares) if self.squares else math.inf if self.imbalance else 0.0

    @property
    def holds(self) -> bool:
        return self.error <= LIMIT


def gradient_key(key: Key) -> Key:
    return key._replace(kind=_GRADIENTS[key.kind])


def total(sums: Mapping[str, Sums], modules: Iterable[str]) -> Sums:
    return sum((sums[module] for module in modules), Sums())


class Flow:
    """Which module makes and which uses each tensor of one step, as the order of the recorded tensors shows."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.makers: dict[Key, str] = {}
        self.users: dict[Key, str] = {}  # of the tensors that can be moved
        self.parents: dict[str, str] = {}
        # A module that has a loss of its own, such as an indexer. Its inputs are detached on purpose.
        self.terms = {
            key: key.name.rpartition(".")[0] for key in dump.tensors if key.kind == "loss" and "." in key.name
        }
        self.apart = set(self.terms.values())
        self._follow_calls()
        trained = (name for name, facts in dump.parameters.items() if facts.get("role") == "trained")
        for key in (Key(1, None, "weight", name) for name in trained):
            self.users[key] = next((each for each in ancestors(key.name) if each in self.parents), ROOT)
        self._join_repeated_calls()
        self._labels = {
            key.micro: int((tensor.read() != IGNORED_LABEL).sum())
            for key, tensor in dump.tensors.items()
            if key[2:] == _TOKENS[2:]
        }
        self._terms_are_means = False
        self.weight_factor = 1.0

    def _follow_calls(self) -> None:
        calls: dict[int | None, list[str]] = defaultdict(lambda: [ROOT])
        for key, tensor in self.dump.tensors.items():
            running = calls[key.micro]
            if key in self.terms:
                self.makers[key] = next((each for each in ancestors(key.name) if each in self.parents), ROOT)
            if key.kind not in ("input", "output") or key.name.endswith(PER_TOKEN):
                continue
            ends_call = key.kind == "output" and key.name in running[1:]
            maker = key.name if ends_call else running[-1]
            if ends_call:
                del running[running.index(key.name, 1) :]
            if gradient_key(key) not in self.dump.tensors or not is_float(tensor.dtype):
                continue
            if key.kind == "input" and not tensor.owner and key._replace(kind="output") in self.dump.tensors:
                self.parents.setdefault(key.name, running[-1])
                running.append(key.name)
            self.makers[key], self.users[key] = maker, running[-1]

    def _join_repeated_calls(self) -> None:
        """A module that is called under two names has one gradient for its weights."""
        holding = {module for key, module in self.users.items() if key.kind == "weight"}
        natives = {key.name: self.dump.tensors[key].native for key in self.users if key.kind == "input"}
        holders = {natives[name]: name for name in holding & natives.keys() if natives[name]}
        bare = self.parents.keys() - holding - set(self.parents.values())
        joined = {name: holders[natives[name]] for name in bare if natives[name] in holders}
        self.makers, self.users = ({k: joined.get(m, m) for k, m in each.items()} for each in (self.makers, self.users))

    def is_apart(self, key: Key) -> bool:
        return not self.apart.isdisjoint(ancestors(key.name))

    def is_given(self, key: Key) -> bool:
        """Whether an isolated run is to take this tensor. A move passes through one that has no gradient."""
        is_detached_on_purpose = key.kind in ("input", "output") and self.is_apart(key)
        return key in self.users or key.kind in ("batch", "choice", "weight") or is_detached_on_purpose

    def _sizes(self, key: Key) -> np.ndarray:
        """How far each element is moved. A zero or a mask in an activation stays as it is."""
        values = self.dump.tensors[key].read()
        if key.kind == "weight":
            return np.full(values.shape, MOVE * (float(np.sqrt(np.square(values).mean())) or 1.0))
        return MOVE * np.abs(np.where(np.isfinite(values), values, 0))

    def moved(self, key: Key, direction: int) -> np.ndarray:
        """Direction -n is the opposite of direction n."""
        values = self.dump.tensors[key].read()
        noise = np.random.default_rng([abs(direction), zlib.crc32(repr(tuple(key)).encode())])
        return values + np.sign(direction) * self._sizes(key) * noise.standard_normal(values.shape)

    def _share(self, micro: int | None) -> float:
        """The factor from a microbatch's recorded gradients to the step's."""
        share = value_of(self.dump.tensors.get(Key(1, micro, "output_grad", LOSS)))
        return 1.0 if share is None else share / max(self._labels.get(micro, 1), 1)

    def _product(self, key: Key, values: np.ndarray) -> tuple[float, float]:
        """The gradient times the step to `values`, and the square of its usual size."""
        if not (gradient := self.dump.tensors.get(gradient_key(key))):
            return 0.0, 0.0
        scaled = gradient.read() * (1 / self.weight_factor if key.kind == "weight" else self._share(key.micro))
        before = self.dump.tensors[key].read()
        step = np.subtract(values, before, out=np.zeros(before.shape), where=values != before)
        return float((scaled * step).sum()), float(np.square(scaled * self._sizes(key)).sum())

    def claimed(self, key: Key, direction: int) -> float:
        """The change of the loss that the recorded gradient predicts for this tensor's move."""
        return self._product(key, self.moved(key, direction))[0]

    def _change(self, run: Dump, key: Key) -> float:
        before, after = (value_of(dump.tensors.get(key)) for dump in (self.dump, run))
        return math.nan if before is None or after is None else after - before

    def _objective_change(self, run: Dump) -> float:
        objectives = [key for key in self.dump.tensors if key[2:] == ("loss", OBJECTIVE)]
        changes = [self._change(run, key) * self._labels[key.micro] * self._share(key.micro) for key in objectives]
        return sum(changes) if objectives else self._change(run, Key(1, None, "loss", LOSS))

    def _term_change(self, run: Dump, key: Key, *, is_mean: bool) -> float:
        return self._change(run, key) * self._share(key.micro) * (self._labels.get(key.micro, 1) if is_mean else 1)

    def learn_terms(self, run: Dump) -> None:
        """A module reports its loss as a sum or as a mean. `run` has moved only tensors inside such modules."""
        change = self._objective_change(run)
        as_sums, as_means = (sum(self._term_change(run, k, is_mean=mean) for k in self.terms) for mean in (False, True))
        self._terms_are_means = abs(change - as_means) < abs(change - as_sums)

    def sums(self, run: Dump, keys: Collection[Key], direction: int) -> dict[str, Sums]:
        """By module, where `run` was given `keys` moved in `direction`. The keys are all apart, or none is."""
        sums: dict[str, Sums] = defaultdict(Sums)
        sums[ROOT].results = self._objective_change(run)
        apart = any(map(self.is_apart, keys))
        for key, module in self.makers.items():
            if key in self.terms:
                change = self._term_change(run, key, is_mean=self._terms_are_means)
                sums[ROOT].results -= change
                sums[module].results += change * apart  # the rest of the model is not to feel it
            else:
                product, squares = self._product(key, run.tensors[key].read())
                sums[module] += Sums(results=product, squares=squares * (self.is_apart(key) == apart))
        sums[ROOT].squares += (MOVE * self.dump.losses.get(1, 0.0) / 10) ** 2  # the rounding of the loss itself
        for key in keys:
            product, squares = self._product(key, self.moved(key, direction))
            part = "weights" if key.kind == "weight" else "inputs"
            sums[self.users[key]] += Sums(**{part: product}, squares=squares)
        return sums

    def above(self, module: str) -> Iterator[str]:
        while module in self.parents:
            yield (module := self.parents[module])


def common_factor(sums: Mapping[str, Sums]) -> float:
    """What the weights' gradients of most modules are too large by; 1 if they have no such factor."""
    needed = [(each.weights, each.results - each.inputs) for each in sums.values() if each.weights]
    factors = [claimed / true for claimed, true in needed if true]
    usual = statistics.median_low(factors) if len(factors) > 1 else 1.0
    alike = sum(math.isclose(factor, usual, rel_tol=100 * LIMIT) for factor in factors)
    return usual if abs(usual - 1) > 10 * LIMIT and alike > max(1, len(factors) / 2) else 1.0


def failing_groups(flow: Flow, sums: Mapping[str, Sums]) -> list[list[str]]:
    """The modules that are out of balance. Those that may hand each other tensors which no tap sees form one group.

    Such a tensor unbalances the module that makes it and the one that uses it, by opposite amounts.
    """
    left = [module for module, each in sums.items() if not each.holds]

    def below(top: str) -> list[str]:
        return [module for module in left if top in flow.above(module)]

    def cancel(top: str, others: list[str]) -> bool:
        """A small module's own error must not pass for the rounding of a large one."""
        together = total(sums, [top, *others])
        return together.holds and abs(together.imbalance) < max(abs(sums[each].imbalance) for each in others) / 3

    involved = {*left, *(parent for module in left for parent in flow.above(module))} & sums.keys()
    for top in sorted(involved, key=lambda module: (-len(list(flow.above(module))), module)):
        alike = defaultdict(list)
        for module in below(top):
            alike[template(module)].append(module)
        pairs = [[each] for each in left if each != top and top in left]
        if others := next((each for each in (below(top), *alike.values(), *pairs) if each and cancel(top, each)), None):
            left = [module for module in left if module not in (top, *others)]
    tops = [module for module in left if not set(flow.above(module)) & set(left)]
    return [[top, *below(top)] for top in tops]
