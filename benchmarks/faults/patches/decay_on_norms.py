"""Weight decay also applies to parameters of one axis."""

from alignment.backends.paddle.optimizer import AdamW


def patch(model):
    AdamW.decay_of = lambda self, parameter: self.weight_decay
