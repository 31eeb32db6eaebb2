"""Modules whose outputs are too large, but only in bf16. The variable SCALED maps each one's name to its factor."""

import json
import os

import paddle


def scaled(output, factor):
    if isinstance(output, tuple):
        return (scaled(output[0], factor), *output[1:])
    return (output.astype("float32") * factor).astype(output.dtype)


def patch(model):
    if all(parameter.dtype != paddle.bfloat16 for parameter in model.parameters()):
        return
    layers = dict(model.named_sublayers())
    for name, factor in json.loads(os.environ["SCALED"]).items():
        layers[name].register_forward_post_hook(lambda _, __, output, factor=factor: scaled(output, factor))
