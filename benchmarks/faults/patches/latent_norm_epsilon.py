"""The query latent's norm keeps a default epsilon, not the config's."""


def patch(model):
    model.model.layers[0].self_attn.q_a_layernorm.eps = 1e-6
