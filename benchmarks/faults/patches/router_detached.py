"""No gradient flows from the router into its input."""


def patch(model):
    gate = model.model.layers[2].mlp.gate
    forward = gate.forward
    gate.forward = lambda x: forward(x.detach())
