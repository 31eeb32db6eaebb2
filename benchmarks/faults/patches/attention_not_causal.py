"""Attention sees later tokens, since its softmax is given a mask that hides nothing."""

import torch


def patch(model):
    def hide_nothing(_, given):
        scores, mask, *rest = given
        return scores, torch.zeros_like(mask), *rest

    for layer in model.decoder.layers:
        layer.self_attention.core_attention.scale_mask_softmax.register_forward_pre_hook(hide_nothing)
