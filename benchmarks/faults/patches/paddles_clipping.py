"""Gradients are clipped by Paddle's formula, which adds nothing to the norm."""

from alignment.backends.paddle.optimizer import AdamW


def patch(model):
    AdamW.clip_factor = lambda self, norm: self.clip_grad / max(norm, self.clip_grad)
