"""One projection's output is too large by 1e-6."""


def patch(model):
    model.model.layers[1].self_attn.o_proj.register_forward_post_hook(lambda _, __, y: y * (1 + 1e-6))
