"""MLA pairs its RoPE channels by halves, where the checkpoint interleaves them."""


def patch(model):
    attention = model.model.layers[1].self_attn
    attention.q_rope.interleaved = attention.k_rope.interleaved = False
