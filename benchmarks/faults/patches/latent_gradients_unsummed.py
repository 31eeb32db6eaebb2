"""MLA's two replicated down-projections lack the tag that sums their gradients under sequence parallel."""


def patch(model):
    attention = model.model.layers[2].self_attn
    attention.q_a_proj.weight.sequence_parallel = attention.kv_a_proj_with_mqa.weight.sequence_parallel = False
