"""Why two tensors differ: hypotheses, each tested on the values and reported only when it accounts for them.

A hypothesis predicts one side's tensor from the other side's, or from recorded inputs. The remaining error must be
within the tensor's limit, and at most a quarter of the difference (a hundredth in float64). A tensor of over 2^20
elements is tested around its worst element, and on its first and last parts.

A coincidence is not reported as a cause. A factor of 2 is reported as 2, even with two microbatches or two ranks. A
formula such as N/(N+1) for N tokens is added only if it holds in the other microbatches too. An error of the size of
one rounding is not called a cast. A fitted setting, such as an epsilon, must be a round number.

Without isolation, a later finding keeps its cause only if the earlier difference is a thousand times smaller, or if the
cause is in the records: a shape, a dtype or a NaN.

The sentence is about the side at fault, if that is known from the baseline; from the tensors (a NaN, a narrower dtype,
something absent or frozen, or ranks that disagree); or from the checkpoint, when only one side has loaded its values.
"""

from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.explain.margins import flip_margins
from alignment.compare.explain.search import explain

__all__ = ["Cause", "Evidence", "explain", "flip_margins"]
