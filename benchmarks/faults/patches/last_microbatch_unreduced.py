"""The reduction runs before the last microbatch's gradients are added, so a rank's slice gets only its own of those."""

from megatron.core.distributed import DistributedDataParallel


def patch(model):
    earlier, finish = {}, DistributedDataParallel.finish_grad_sync

    def remember(*_):
        earlier.update({parameter: parameter.main_grad.clone() for parameter in model.parameters()})

    def finish_too_early(self, *args, **kwargs):
        last = {parameter: parameter.main_grad - grad for parameter, grad in earlier.items()}
        for parameter, grad in earlier.items():
            parameter.main_grad.copy_(grad)
        finish(self, *args, **kwargs)
        for parameter, grad in last.items():
            parameter.main_grad.add_(grad)

    model.register_forward_pre_hook(remember)
    DistributedDataParallel.finish_grad_sync = finish_too_early
