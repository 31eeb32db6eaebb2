"""The microbatches' gradients are added up in a bf16 buffer, whatever the recipe says."""

from megatron.core.distributed import DistributedDataParallel


def patch(model):
    build = DistributedDataParallel.__init__

    def narrowed(self, *args, ddp_config, **kwargs):
        ddp_config.grad_reduce_in_fp32 = False
        build(self, *args, ddp_config=ddp_config, **kwargs)

    DistributedDataParallel.__init__ = narrowed
