"""The two log lines by which users' trainers are compared today, so that their scripts can read our logs too."""

from __future__ import annotations

import hashlib

import numpy as np

from alignment.spec.job import IGNORED_LABEL


def _md5(values: np.ndarray) -> str:
    return hashlib.md5(np.ascontiguousarray(values, np.float32).tobytes(), usedforsecurity=False).hexdigest()


def print_anchors(rank: int, per_token: np.ndarray, labels: np.ndarray) -> None:
    """Print one microbatch's `[batch, sequence]` losses, and their mean over the labels, both as float32."""
    counted = per_token[labels != IGNORED_LABEL]
    mean = np.asarray(counted.sum(dtype=np.float64) / max(counted.size, 1), np.float32)
    print(
        f"per_token_loss: rank={rank} shape={list(per_token.shape)} md5={_md5(per_token)}\n"
        f"final_loss: rank={rank} val={float(mean)!r} md5={_md5(mean)}\n",
        end="",  # one write, so that ranks which share a log do not split each other's lines
        flush=True,
    )
