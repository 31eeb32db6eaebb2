"""Weight decay is added to the gradient, as in Adam with L2."""

from alignment.backends.paddle.optimizer import AdamW


def patch(model):
    update = AdamW.update
    AdamW.update = lambda self, state, grad, lr, decay: update(self, state, grad + decay * state.master, lr, 0.0)
