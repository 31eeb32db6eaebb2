"""The indexer alone pairs its RoPE channels by halves."""


def patch(model):
    indexer = model.model.layers[2].self_attn.core_attention.indexer
    indexer.q_rope.interleaved = indexer.k_rope.interleaved = False
