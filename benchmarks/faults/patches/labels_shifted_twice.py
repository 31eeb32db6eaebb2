"""The loss shifts labels that are shifted already, so each position learns the token after the next."""

import torch.nn.functional as F

from alignment.backends.job import IGNORED_LABEL


def patch(model):
    compute = model.compute_language_model_loss

    def shifting(labels, logits):
        shifted = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        return compute(shifted, logits).masked_fill(shifted == IGNORED_LABEL, 0)

    model.compute_language_model_loss = shifting
