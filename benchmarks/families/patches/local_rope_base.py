"""Sliding layers get RoPE at `rope_local_base_freq`. PaddleFormers gives every layer the full layers' base."""

import copy

import paddle


def patch(model):
    config = copy.deepcopy(model.config)
    config.rope_parameters = {"rope_type": "default", "rope_theta": config.rope_local_base_freq}
    local = type(model.model.rotary_emb)(config)

    def with_local_rope(forward):
        def call(hidden_states, **arguments):
            positions = paddle.arange(hidden_states.shape[1]).expand(hidden_states.shape[:2])
            return forward(hidden_states, **arguments | {"position_embeddings": local(hidden_states, positions)})

        return call

    for layer in model.model.layers:
        if layer.self_attn.is_sliding:
            layer.self_attn.forward = with_local_rope(layer.self_attn.forward)
