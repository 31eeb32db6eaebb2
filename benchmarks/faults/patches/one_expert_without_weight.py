"""One expert ignores its routing weight."""


def patch(model):
    model.model.layers[3].mlp.experts[2].weigh = lambda x, weights: x
