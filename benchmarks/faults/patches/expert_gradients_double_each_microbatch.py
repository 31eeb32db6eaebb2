"""Under expert parallel alone, an expert's buffer is on one rank, and each microbatch adds it to itself."""


def patch(model):
    def add_to_itself(*_):
        for parameter in model.parameters():
            if not getattr(parameter, "allreduce", True):
                parameter.main_grad.add_(parameter.main_grad)

    model.register_forward_pre_hook(add_to_itself)
