"""A fault to try: align run glm52 --set train.steps=2 --set sides.paddle.patch=examples/wrong_epsilon.py"""


def patch(model):
    dict(model.named_sublayers())["model.layers.1.self_attn.q_a_layernorm"].eps = 1e-6
