"""The shared expert's result is added at half its weight."""


def patch(model):
    moe = model.model.layers[1].mlp
    moe.forward = lambda x: moe.experts(x, *moe.gate(x)) + moe.shared_experts(x) * 0.5
