"""Routing weights are gathered from the biased scores."""


def patch(model):
    gate = model.model.layers[2].mlp.gate
    weigh = gate.weigh
    gate.weigh = lambda scores, choice: weigh(scores + gate.e_score_correction_bias, choice)
