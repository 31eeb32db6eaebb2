"""A norm's weight lacks the tag that sums its gradient under sequence parallel."""


def patch(model):
    model.model.layers[1].input_layernorm.weight.sequence_parallel = False
