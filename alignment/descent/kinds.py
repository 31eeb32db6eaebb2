"""What an operation does, whatever its framework calls it."""

from __future__ import annotations

import re

_SAME = {
    "matmul": "mm bmm addmm baddbmm linear linear_v2 rmatmul einsum dot mv",
    "multiply": "mul rmul scale",
    "add": "radd add_n",
    "subtract": "sub rsub",
    "divide": "div rdiv truediv rtruediv",
    "pow": "rpow square elementwise_pow",
    "silu": "swish",
    "softmax": "safe_softmax",
    "clip": "clamp clamp_min clamp_max hardtanh",
    "max": "amax",
    "norm": "linalg_vector_norm p_norm",
    "layer_norm": "native_layer_norm",
    "cast": "to_copy",
    "concat": "cat stack",
    "slice": "getitem_dygraph select narrow split split_with_sizes split_with_num unbind chunk strided_slice",
    "gather": "index index_select take_along_axis gather_nd embedding masked_select",
    "scatter": "index_put put_along_axis setitem_dygraph index_add scatter_add index_copy",
    "repeat": "expand expand_as tile repeat_interleave",
    "transpose": "t permute",
    "reshape": "view unsafe_view view_shape flatten squeeze unsqueeze alias as_strided",
    "copy": "clone assign contiguous detach lift_fresh argument",
    "all_reduce": "allreduce",
    "reduce_scatter": "reduce_scatter_base",
    "all_gather": "allgather allgather_base",
}
_KINDS = {name: kind for kind, names in _SAME.items() for name in names.split()}
_BACKWARD = re.compile(r"_?backward\d*(_data)?$")
_ACTIVATIONS = "silu gelu relu leaky_relu elu selu mish hardswish hardsigmoid sigmoid tanh softplus softmax log_softmax"

ACTIVATIONS = frozenset(_ACTIVATIONS.split())
# They put no element in another place, or in one that a later operation undoes as often as not.
PLAIN = frozenset(("reshape", "copy", "cast", "transpose"))
MOVES = PLAIN | {"concat", "slice", "gather", "repeat", "roll", "flip", "pad", "neg", "all_gather"}


def spoken(name: str) -> str:
    """The framework's name without its decorations: `__mul__` and `_foreach_mul_` are `mul`."""
    return name.removeprefix("_foreach").removesuffix("_dygraph").strip("_")


def kind_of(name: str) -> str:
    """An operation's backward has the kind of its forward."""
    bare = _BACKWARD.sub("", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).removeprefix("_foreach").strip("_")
    return _KINDS.get(bare, bare)
