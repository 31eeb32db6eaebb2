"""Under context parallel, each rank attends only to the tokens that it holds."""

import torch

from alignment.patches.megatron import local_attention


def patch(model):
    causal = local_attention.hidden_keys

    def hidden_keys(queries, size, window):
        return causal(queries, size, window) | ~torch.isin(torch.arange(size), queries)

    local_attention.hidden_keys = hidden_keys
