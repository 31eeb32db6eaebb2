"""Full attention gets a causal mask. PaddleFormers passes none, and its eager attention then sees later tokens."""

import paddle


def patch(model):
    def with_mask(forward):
        def call(hidden_states, **arguments):
            length = hidden_states.shape[1]
            future = paddle.full([length, length], float("-inf"), hidden_states.dtype).triu(1)
            return forward(hidden_states, **arguments | {"attention_mask": future[None, None]})

        return call

    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.forward = with_mask(layer.self_attn.forward)
