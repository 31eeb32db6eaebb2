"""The gradients, and so their norm, are too small: the buffer is cleared before each microbatch, not each step."""


def patch(model):
    def clear(*_):
        for parameter in model.parameters():
            parameter.main_grad.zero_()

    model.register_forward_pre_hook(clear)
