"""The router's bias passes through bf16 while it is loaded."""


def patch(model):
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    bias.set_value(bias.astype("bfloat16").astype(bias.dtype))
