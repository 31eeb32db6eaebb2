"""Default RoPE falls through to YaRN."""

from alignment.backends.paddle.model.rope import Yarn


def patch(model):
    attention = model.model.layers[2].self_attn
    attention.q_rope.yarn = attention.k_rope.yarn = Yarn(factor=40, original_max_position_embeddings=4096)
