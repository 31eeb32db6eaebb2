"""MTP joins the hidden state and the embedding in the wrong order."""

import paddle


def patch(model):
    layer = model.model.layers[4]

    def forward(x, embedded, context):
        embedded = layer.enorm(embedded)
        x = layer.eh_proj(paddle.concat([layer.hnorm(x), embedded], -1))
        return layer.norm(layer.transformer_layer(x, context))

    layer.forward = forward
