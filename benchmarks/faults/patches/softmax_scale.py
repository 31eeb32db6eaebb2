"""Attention scales its logits by the width without the RoPE channels."""


def patch(model):
    attention = model.model.layers[0].self_attn
    attention.core_attention.softmax_scale = attention.nope**-0.5
