"""The MTP loss is averaged under a mask of all ones."""

import paddle


def patch(model):
    reduce = model.mtp_loss.reduce
    model.mtp_loss.reduce = lambda per_token, mask: reduce(per_token, paddle.ones_like(mask))
