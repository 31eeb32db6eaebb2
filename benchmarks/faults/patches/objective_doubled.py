"""What is backpropagated is scaled by a context-parallel size that the gradients are never divided by."""


def patch(model):
    model.register_forward_post_hook(lambda _, __, losses: losses._replace(objective=losses.objective * 2))
