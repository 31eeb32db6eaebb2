"""The gate's weight is held in another dtype than the rest of the model."""

import paddle


def patch(model):
    gate = model.model.layers[1].mlp.gate
    values = gate.weight.astype("float32" if gate.weight.dtype == paddle.bfloat16 else "bfloat16")
    gate.weight = gate.create_parameter(values.shape, None, values.dtype, False, paddle.nn.initializer.Constant(0))
    gate.weight.set_value(values)
