"""One fault for each of several checks, in separate modules of the reference model."""

import paddle


class HalvedGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 1.0

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5


def patch(model):
    first, second = model.model.layers
    activate, route, normalize = first.mlp.activate, second.mlp.gate.forward, second.input_layernorm.normalize

    def mixing_rows(x):
        return normalize(x) + 0.01 * x.mean(axis=0, keepdim=True)

    first.mlp.activate = lambda fused: HalvedGradient.apply(activate(fused))
    second.mlp.gate.forward = lambda x, *rest: route(x.detach(), *rest)
    second.input_layernorm.normalize = mixing_rows
