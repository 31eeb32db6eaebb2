"""Expert gradients are too large by the expert-parallel size."""


def patch(model):
    for parameter in model.parameters():
        if getattr(parameter, "is_expert", False):
            parameter.register_hook(lambda grad: grad * 2)
