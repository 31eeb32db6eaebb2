"""AdamW's kernel holds its betas as C floats, whatever the optimizer object says."""

import numpy as np

from alignment.backends.paddle.optimizer import AdamW


def patch(model):
    step = AdamW.step

    def narrowed(self, *args):
        self.adam_beta1, self.adam_beta2 = np.float32([self.adam_beta1, self.adam_beta2]).tolist()
        step(self, *args)

    AdamW.step = narrowed
