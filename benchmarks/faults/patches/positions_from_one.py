"""One layer counts positions from 1. Attention does not change, since RoPE is relative."""


def patch(model):
    attention = model.model.layers[3].self_attn
    for rope in (attention.q_rope, attention.k_rope):
        rope.forward = lambda x, positions, forward=rope.forward: forward(x, positions + 1)
