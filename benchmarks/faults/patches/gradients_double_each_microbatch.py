"""Where a buffer's group has one rank, the reduction after each microbatch adds the buffer to itself."""


def patch(model):
    def add_to_itself(*_):
        for parameter in model.parameters():
            parameter.main_grad.add_(parameter.main_grad)

    model.register_forward_pre_hook(add_to_itself)
