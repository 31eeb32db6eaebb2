"""Why two tensors differ: hypotheses, each tested on the values and reported only when it accounts for them."""

from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.explain.margins import flip_margins
from alignment.compare.explain.search import explain

__all__ = ["Cause", "Evidence", "explain", "flip_margins"]
