"""Under the distributed optimizer, the gradient norm is too small: each rank takes it over its own slices alone."""

import torch
from megatron.core.optimizer import optimizer


def patch(model):
    def norm(grads, *args, **kwargs):
        return float(torch.stack([grad.square().sum() for grad in grads]).sum().sqrt())

    optimizer.get_grad_norm_fp32 = norm
