"""A norm has an epsilon that the case knows of. Its weight's gradient is wrong too, by a factor of -100."""


def patch(model):
    norm = model.model.layers[1].self_attn.q_a_layernorm
    norm.eps = 1e-6
    norm.weight.register_hook(lambda grad: grad * -100)
