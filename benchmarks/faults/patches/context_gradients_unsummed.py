"""Under context parallel, a key or value gets a gradient only from the queries on its own rank."""

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

from alignment.patches.megatron import local_attention


def patch(model):
    def whole_row(part, tokens, group):
        parts = gather_from_sequence_parallel_region(part.contiguous(), tensor_parallel_output_grad=False, group=group)
        return parts[torch.cat(tokens).argsort()]

    local_attention.whole_row = whole_row
