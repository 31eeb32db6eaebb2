"""A module whose output is its input with pairs of channels turned by an angle that grows with the position."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View, number, slope
from alignment.compare.explain.registry import Group, hypothesis

PAIRINGS = ("half-split", "interleaved")


class Rotation(NamedTuple):
    reads: str  # how the input's channels pair up
    writes: str
    amplitude: float
    before: np.ndarray  # complex, [position, everything else, pair]
    after: np.ndarray


def _complex(values: np.ndarray, pairing: str, axis: int) -> np.ndarray:
    # The last position is left out: a table that was rolled, as for multi-token prediction, wraps around there.
    values = np.moveaxis(values, axis, 0)[:-1]
    values = values.reshape(len(values), -1, values.shape[-1])
    real, imaginary = np.split(values, 2, axis=-1) if pairing == "half-split" else (values[..., ::2], values[..., 1::2])
    return np.asarray(real + 1j * imaginary)


def _rotation(pair: Pair, view: View) -> Rotation | None:
    """A rotation keeps the length of each pair of channels. Only the right pairing of channels shows that."""
    x, axis = pair.beside(view.given, "input"), pair.sequence_axes[0]
    if x is None or x.shape != view.values.shape:
        return None
    for reads, writes in itertools.product(PAIRINGS, repeat=2):
        before, after = _complex(x, reads, axis), _complex(view.values, writes, axis)
        amplitude = float(slope(np.abs(after), np.abs(before)))
        if amplitude and pair.close(amplitude * np.abs(before), np.abs(after)):
            return Rotation(reads, writes, amplitude, before, after)
    return None


def _turn(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the angle gained per position, and the angle at the first position."""
    turns = (after * before.conj()).sum(axis=1)
    rate = np.angle(turns[1:] * turns[:-1].conj()).mean(axis=0)
    start = np.angle((turns * np.exp(-1j * np.outer(np.arange(len(turns)), rate))).sum(axis=0))
    return rate, start


def _fits(pair: Pair, predicted: np.ndarray, actual: np.ndarray) -> bool:
    return pair.fits(np.stack([predicted.real, predicted.imag]), np.stack([actual.real, actual.imag]))


@hypothesis(Group.VALUES, rank=200)
def rotary_formula(pair: Pair) -> Cause | None:
    shape, axes = pair.a.shape, pair.sequence_axes
    if pair.key.kind != "output" or len(axes) != 1 or axes[0] >= len(shape) - 1 or shape[axes[0]] < 4 or shape[-1] % 2:
        return None
    first = _rotation(pair, pair.reference)
    second = first and _rotation(pair, pair.other)
    if not first or not second:
        return None
    rates, other_rates = (_turn(each.before, each.after)[0] for each in (first, second))
    if min(np.abs(rates).max(), np.abs(other_rates).max()) < 0.01:
        return None  # an identity keeps lengths too
    if first.reads != second.reads:
        return Cause("rotary", f"rotary pairs: {pair.each(first.reads, second.reads)}")
    if first.writes != second.writes:
        return Cause("rotary", f"rotated channels are laid out {pair.each(first.writes, second.writes)}")
    return _angles(pair, first, second, rates, other_rates)


def _angles(pair: Pair, first: Rotation, second: Rotation, rates: np.ndarray, other_rates: np.ndarray) -> Cause | None:
    scale = second.amplitude / first.amplitude
    scaled, positions = scale * first.after, np.arange(len(first.after))[:, None, None]
    extra_rate, extra_start = _turn(first.after, second.after)
    if _fits(pair, scaled, second.after):
        return None
    if (by := round(extra_start[0] / rates[0], 0) if rates[0] else 0) and _fits(
        pair, scaled * np.exp(1j * by * rates), second.after
    ):
        say, (ours, theirs) = "rotary positions: {}'s are {}'s {:+.0f}".format, pair.evidence.sides
        return Cause("rotary", say(theirs, ours, by), by_side={ours: say(ours, theirs, -by)})
    if not _fits(pair, scaled * np.exp(1j * (extra_start + positions * extra_rate)), second.after):
        return None
    if np.abs(extra_rate).max() * len(positions) < np.abs(extra_start).max() / pair.gain:
        return Cause(
            "rotary", "rotary angles: each pair is turned further by a fixed angle, as by an offset in positions"
        )
    if pair.close(-rates, other_rates):
        return Cause("rotary", "rotary direction: the two sides turn opposite ways")
    text = _frequencies(pair, rates, other_rates)
    return Cause(
        "rotary",
        text
        + (
            f"; the result is also {scale:.4g} times as long on {pair.other.name}"
            if abs(scale - 1) > pair.noise
            else ""
        ),
    )


def _frequencies(pair: Pair, rates: np.ndarray, other_rates: np.ndarray) -> str:
    powers = -np.arange(len(rates)) / len(rates)
    bases = []
    for view, each in zip(pair.views, (rates, other_rates), strict=True):
        measured = float(f"{abs(each[1]) ** -len(each):.3g}") if len(each) > 1 and each[1] else None
        guesses = (base for base in (view.setting(pair.evidence.module, "rope_theta"), measured) if base and base > 0)
        bases.append(next((base for base in guesses if np.allclose(base**powers, each, 0, pair.noise / 16)), None))
    if bases[0] and bases[1] and bases[0] != bases[1]:
        return f"rotary base: {pair.each(number(bases[0]), number(bases[1]))}"
    worst = int(np.abs(other_rates - rates).argmax())
    digits = next((n for n in range(3, 16) if f"{rates[worst]:.{n - 1}g}" != f"{other_rates[worst]:.{n - 1}g}"), 3)
    turns = pair.each(f"{rates[worst]:.{digits}g}", f"{other_rates[worst]:.{digits}g}")
    return f"rotary frequencies differ: pair {worst} turns per position by {turns}"
