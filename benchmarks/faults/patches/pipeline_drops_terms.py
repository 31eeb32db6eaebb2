"""A pipeline stage passes on its hidden states, but not the further losses of its layers."""


def patch(model):
    forward = model.forward
    if model.mesh.pp.rank < model.mesh.pp.size - 1:
        model.forward = lambda *args, **kwargs: forward(*args, **kwargs)._replace(objective=0)
