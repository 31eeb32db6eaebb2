"""The chosen routing weights are not divided by their sum."""


def patch(model):
    model.model.layers[3].mlp.gate.normalize = False
