"""SwiGLU applies its activation to the wrong half."""

import paddle


def patch(model):
    mlp = model.model.layers[0].mlp
    activate = mlp.activate
    mlp.activate = lambda fused: activate(paddle.concat(fused.chunk(2, -1)[::-1], -1))
