"""Index scores are summed over heads without their ReLU."""


def patch(model):
    model.model.layers[0].self_attn.core_attention.indexer.activation = lambda scores: scores
