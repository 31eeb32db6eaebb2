"""A layer without an indexer borrows the top-k of the first layer, not of the last that has one."""


def patch(model):
    model.model.layers[3].self_attn.core_attention.source_layer = 0
