"""What dotted names say: their numbers, their modules, and how alike two of them are."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator

UNPAIRED = "~unpaired"  # ends a name that would otherwise pass for another tensor's

_PHRASES = {"input_layernorm": "attn_norm", "post_attention_layernorm": "mlp_norm"}
_SYNONYMS = {
    **dict.fromkeys(("layernorm", "rmsnorm", "ln"), "norm"),
    **dict.fromkeys(("ffn", "ff"), "mlp"),
    "attention": "attn",
    "query": "q",
    "key": "k",
    "value": "v",
    "beta": "bias",
}
_EMPTY_WORDS = {"weight", "scale", "gamma", "default", "self"}
_HEAD, _EMBEDDING = re.compile("head|output|unembed|logits"), re.compile("(?<!un)emb|wte")


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def ancestors(name: str) -> Iterator[str]:
    """The nearest first, down to the root's empty name."""
    while name:
        yield (name := parent(name))


def numbers(name: str) -> tuple[int, ...]:
    return tuple(int(step) for step in name.split(".") if step.isdecimal())


def template(name: str) -> str:
    """What the name has in common with the same parameter's name in other layers and experts."""
    return ".".join("*" if step.isdecimal() else step for step in name.split("."))


def renumber(name: str, new: Iterable[int]) -> str:
    pending = iter(new)
    return ".".join(str(next(pending)) if step.isdecimal() else step for step in name.split("."))


def bias_names(weight: str) -> list[str]:
    """What the bias that goes with a weight may be called."""
    step = leaf(weight)
    steps = [re.sub("weight|kernel|scale|gamma", "bias", step), f"{step}_bias", re.sub("^w", "b", step)]
    return [weight.removesuffix(step) + each for each in steps if each != step]


def are_tied(one: str, other: str) -> bool:
    """Whether two parameters of equal values belong to different modules that share them."""
    a, b = leaf(parent(one)), leaf(parent(other))
    if _EMBEDDING.search(a) and a == b:
        return len(numbers(one)) != len(numbers(other))
    return any(_HEAD.search(x) and _EMBEDDING.search(y) and not _EMBEDDING.search(x) for x, y in ((a, b), (b, a)))


@functools.lru_cache(maxsize=1 << 12)
def _words(name: str) -> frozenset[str]:
    for phrase, plain in _PHRASES.items():
        name = name.replace(phrase, plain)
    return frozenset(_SYNONYMS.get(word, word) for word in re.findall(r"[a-z]+|\d+", name.lower())) - _EMPTY_WORDS


def likeness(one: str, other: str) -> tuple[int, float]:
    """How many leading parts two names share, and the fraction of their other words that match, if over half."""
    a, b = one.split("."), other.split(".")
    depth = next((i for i, (x, y) in enumerate(zip(a[:-1], b[:-1], strict=False)) if x != y), min(len(a), len(b)) - 1)
    ours, theirs = _words(".".join(a[depth:])), _words(".".join(b[depth:]))
    share = len(ours & theirs) / len(ours | theirs) if ours | theirs else 1.0
    return depth, share if share > 0.5 else 0.0
