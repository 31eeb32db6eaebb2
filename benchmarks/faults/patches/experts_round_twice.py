"""SwiGLU's result is rounded to bf16 before the routing weight is applied, and that weight is rounded too."""


def patch(model):
    def rounded(x):
        return x.astype("bfloat16").astype(x.dtype)

    for expert in model.model.layers[2].mlp.experts:
        expert.weigh = lambda x, weights, weigh=expert.weigh: weigh(rounded(x), rounded(weights))
