"""The indexer's head weights are rounded to bf16 before they are scaled."""


def patch(model):
    indexer = model.model.layers[2].self_attn.core_attention.indexer
    scale = indexer.scale
    indexer.scale = lambda weights: scale(weights.astype("bfloat16").astype(weights.dtype))
