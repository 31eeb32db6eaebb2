"""The dense MLP's gate goes through GELU."""

import paddle.nn.functional as F


def patch(model):
    def activate(fused):
        gate, up = fused.chunk(2, -1)
        return F.gelu(gate) * up

    model.model.layers[0].mlp.activate = activate
