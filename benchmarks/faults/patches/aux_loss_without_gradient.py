"""The auxiliary loss is computed and logged, but the tensor that would carry its gradient is dropped."""

import functools


def patch(model):
    def dropping(gate, weights, *args, **kwargs):
        type(gate).attach_and_log_load_balancing_loss(gate, weights, *args, **kwargs)
        return weights

    for gate in (each for each in model.modules() if hasattr(each, "attach_and_log_load_balancing_loss")):
        gate.attach_and_log_load_balancing_loss = functools.partial(dropping, gate)
