"""Functions that several blocks share, over the last axis."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F


def hide(scores: paddle.Tensor, allowed: paddle.Tensor) -> paddle.Tensor:
    """Minus infinity where not allowed."""
    return scores + allowed.astype(scores.dtype).log()


def masked_softmax(scores: paddle.Tensor, allowed: paddle.Tensor) -> paddle.Tensor:
    # Paddle's CPU kernel clamps its exponent at -64, which would leave hidden positions a weight.
    return F.softmax(hide(scores, allowed)) * allowed.astype(scores.dtype)


def log_softmax(scores: paddle.Tensor) -> paddle.Tensor:
    """Without the clamp of Paddle's CPU kernel."""
    shifted = scores - scores.detach().max(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def top_k(scores: paddle.Tensor, k: int) -> paddle.Tensor:
    """The indices of the highest scores. Ties go to the lowest index, whatever the length of the row."""
    return paddle.argsort(scores.detach(), descending=True, stable=True)[..., :k]


def chosen(choice: paddle.Tensor, count: int) -> paddle.Tensor:
    """Indices `[..., k]` as a mask `[..., count]`. An index of -1 chooses nothing."""
    marks = paddle.zeros([*choice.shape[:-1], count + 1], "int32")
    return marks.put_along_axis(choice + 1, 1, -1, broadcast=False)[..., 1:].astype("bool")
